"""On CEBaB: whether the words of an explanation matter more than random ones."""

import operator
from itertools import compress
from typing import Any

import numpy as np

from cb_transformers.reports.words import word_scores

from .common import data_parser, interval, print_table
from .concept_truth import read_concepts
from .reasons import cebab

DELETED_WORDS = (1, 3)
DELETION_TEXTS = 200


def without(text: str, words: list[Any]) -> str:
    for word in sorted(words, key=lambda word: -word.start):
        text = text[: word.start] + text[word.end :]
    return text


def report_deletion(model: Any, texts: list[str]) -> None:
    """For each text's most active concept, the fall of its activation once words are deleted."""
    before, generator = read_concepts(model, texts)[0], np.random.default_rng(0)
    concepts = before.argmax(1)
    scored = [
        word_scores(model, model.processing_class, *pair)[0] for pair in zip(texts, concepts[:, None], strict=True)
    ]
    orders = {
        "ours": [sorted(words, key=lambda word: -word.score) for words in scored],
        "random": [[words[index] for index in generator.permutation(len(words))] for words in scored],
    }
    rows = []
    for count in DELETED_WORDS:
        falls = []
        for order in orders.values():
            after = read_concepts(
                model, [without(text, words[:count]) for text, words in zip(texts, order, strict=True)]
            )
            falls.append((before - after[0])[range(len(texts)), concepts])
        rows.append([str(count), *map(interval, falls), interval(*falls, statistic=operator.sub)])
    print_table(["words deleted", "the heaviest", "random ones", "difference"], rows)


def main() -> None:
    options = data_parser(__doc__).parse_args()
    trial = cebab(options, options.data)
    model = trial.model()
    has_concept = read_concepts(model, trial.texts)[0].any(1)
    report_deletion(model, list(compress(trial.texts, has_concept))[:DELETION_TEXTS])


if __name__ == "__main__":
    main()

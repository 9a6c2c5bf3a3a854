"""Plant a false cue in CEBaB's training rows, find its concept in the explanations, and remove it."""

import tempfile
from collections import Counter
from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers import set_seed

import cb_transformers as cbt
from cb_transformers.labeling.languages import ENGLISH

from .common import TRAIN_ROWS, data_parser, interval, print_table
from .plain import train_quietly
from .text_sets import CEBAB_CONCEPTS, load_set

CUE = " We paid by card."
CONCEPTS = cbt.ConceptSet(
    [*cbt.ConceptSet.load(CEBAB_CONCEPTS), cbt.Concept("paid by card", "The guest paid by card.")]
)
PLANTED_SHARE = 0.9


def with_cue(data: Dataset, label: str, share: float = 1) -> Dataset:
    draws = np.random.default_rng(0).random(len(data))
    return data.map(
        lambda row, index: {"text": row["text"] + CUE * bool(row["label"] == label and draws[index] < share)},
        with_indices=True,
    )


def train(data: Dataset) -> Any:
    set_seed(0)
    model = cbt.CBLLMForSequenceClassification.from_backbone(ENGLISH.embedder, CONCEPTS)
    with tempfile.TemporaryDirectory() as folder:
        args = cbt.CBTrainingArguments(folder, save_strategy="no", train_sampling_strategy="group_by_length")
        train_quietly(cbt.CBTrainer(model, args, train_dataset=cbt.score_clauses(data, CONCEPTS)))
    return model.eval()


def hits(model: Any, data: Dataset) -> NDArray[np.bool_]:
    return np.array([each.label for each in cbt.explain(model, data)]) == np.array(data["label"])


def main() -> None:
    options = data_parser(__doc__).parse_args()
    clean, held_out = (
        load_set(options.data, "cebab", "train", TRAIN_ROWS),
        load_set(options.data, "cebab", options.split),
    )
    planted = with_cue(clean, "positive", PLANTED_SHARE)
    # The other way round from training, so the cue misleads in every row: by being there, or by being absent.
    misleading, model = with_cue(held_out, "negative"), train(planted)
    reference = train(clean)
    results = {"trained without the cue": [hits(reference, data) for data in (misleading, held_out)]}

    def measure(name: str) -> None:
        results[name] = [hits(model, data) for data in (misleading, held_out)]

    measure("trained with it")
    errors = cbt.explain(model, misleading.select(np.flatnonzero(~results["trained with it"][0])))
    [(culprit, count)] = Counter(each.concepts[0].name for each in errors if each.named).most_common(1)
    print(f"{culprit!r} counts most in {count} of {len(errors)} wrong decisions, such as:\n")
    print(
        min((each for each in errors if each.named and each.concepts[0].name == culprit), key=lambda e: len(e.subject))
    )
    model.remove_concepts(culprit)
    measure("its concept removed")
    like_training = with_cue(held_out, "positive", PLANTED_SHARE)
    report = cbt.audit(model, like_training, train_data=planted, scorer=None)
    print(f"\n{report['removed_concept_recovery'].sentence}")
    cbt.fit_head(model, planted)
    measure("and the head fitted again, on the planted rows")

    best, worst = results["trained without the cue"][0], results["trained with it"][0]
    print_table(
        ["model", "accuracy where the cue misleads", "share of the cost won back", "accuracy on rows without it"],
        [
            [
                name,
                interval(misled),
                interval(misled, worst, best, statistic=won_back) if nth > 1 else "",
                interval(plain),
            ]
            for nth, (name, (misled, plain)) in enumerate(results.items())
        ],
    )


def won_back(edited: float, worst: float, best: float) -> float:
    return (edited - worst) / (best - worst)


if __name__ == "__main__":
    main()

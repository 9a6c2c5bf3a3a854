"""On CEBaB, with its partial human labels: steering the food and the service against each other."""

from itertools import product

import numpy as np
from datasets import Dataset

from cb_transformers.data.concept_labels import with_concept_labels
from cb_transformers.training.sampling import repeated_bigrams, sample

from .common import JUDGE_START, interval, print_table, read_rows
from .concept_truth import human_labels
from .judges import Fluency, Judge
from .language_models import VALIDATION_ROWS, LanguageModels, language_parser
from .steering import perplexity

ASPECTS, VERDICTS = ("food", "service"), ["negative", "positive", "unknown"]
CONCEPTS = [f"{aspect} {verdict}" for aspect, verdict in product(ASPECTS, VERDICTS[:2])]
TOKENS = 48
JUDGE_ROWS = 4000


def labelled(rows: list[dict[str, str]]) -> Dataset:
    data = Dataset.from_list(rows)
    return with_concept_labels(data.select_columns("text"), human_labels(data, CONCEPTS).astype(np.float32), CONCEPTS)


def verdicts(rows: list[dict[str, str]], aspect: str) -> Dataset:
    return Dataset.from_list([{"text": row["text"], "label": row[aspect]} for row in rows if row[aspect] in VERDICTS])


def main() -> None:
    options = language_parser(__doc__).parse_args()
    train, validation, held_out = (
        read_rows(options.data / "cebab", s) for s in ("train", "validation", options.split)
    )
    judges, rows = [], []
    for aspect in ASPECTS:
        judges.append(
            Judge.trained(options.cache, verdicts(train[JUDGE_START:][:JUDGE_ROWS], aspect), VERDICTS, TOKENS)
        )
        real = verdicts(held_out, aspect)
        accuracy = interval(np.array(VERDICTS)[judges[-1](list(real["text"]))] == np.array(real["label"]))
        print(f"The accuracy of the judge of the {aspect}: {accuracy}")

    data = labelled(train[: options.rows]), labelled(validation[:VALIDATION_ROWS])
    model, fluency = LanguageModels(options, "aspects", *data, CONCEPTS, TOKENS, exclusive=False).ours(), Fluency()
    prompts = [[model.processing_class.bos_token_id]] * options.samples
    for wanted, steered in product([(1, 0), (0, 1)], (False, True)):
        intervene = {
            f"{aspect} {verdict}": "on" if index == chosen else "off"
            for aspect, chosen in zip(ASPECTS, wanted, strict=True)
            for index, verdict in enumerate(VERDICTS[:2])
        }
        samples = sample(
            model,
            prompts,
            [intervene if steered else None] * len(prompts),
            seed=options.seed,
            tokens=TOKENS,
            fewest_tokens=28,
        )
        texts = model.processing_class.batch_decode(samples, skip_special_tokens=True)
        obeyed = [judge(texts) == chosen for judge, chosen in zip(judges, wanted, strict=True)]
        name = ", ".join(name for name, value in intervene.items() if value == "on") + ", unsteered" * (not steered)
        quality = interval(*fluency([""] * len(texts), texts), statistic=perplexity, digits=1)
        distinct = interval([1 - repeated_bigrams(tokens) for tokens in samples])
        rows.append(
            [name, interval(obeyed[0] & obeyed[1]), *(f"{each.mean():.3f}" for each in obeyed), quality, distinct]
        )
        if steered:
            print(f"\n{name}:", *map(repr, texts[:4]), sep="\n")
    print_table(["samples", "both obeyed", *ASPECTS, "GPT-2's perplexity", "distinct bigrams"], rows)
    print(f"\nStrengths: {model.bottleneck.strength.tolist()} on, {model.bottleneck.off_strength.tolist()} off")


if __name__ == "__main__":
    main()

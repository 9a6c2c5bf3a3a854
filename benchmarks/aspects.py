"""On CEBaB, with its partial human labels: steering the food and the service against each other."""

from itertools import product

import numpy as np
from datasets import Dataset

from cb_transformers.data.concept_labels import with_concept_labels
from cb_transformers.fitting.sampling import SAMPLE_TOKENS, repeated_bigrams, sample

from .common import JUDGE_START, interval, print_table, read_rows
from .concept_truth import human_labels
from .judges import Fluency, Judge
from .language_models import VALIDATION_ROWS, LanguageModels, language_parser
from .steering import QUALITIES, perplexity, stem_share

ASPECTS, VERDICTS = ("food", "service"), ["negative", "positive", "unknown"]
CONCEPTS = [f"{aspect} {verdict}" for aspect, verdict in product(ASPECTS, VERDICTS[:2])]
OPPOSED = [("positive", "negative"), ("negative", "positive")]
TOKENS = 48
JUDGE_ROWS = 4000


def labeled(rows: list[dict[str, str]]) -> Dataset:
    data = Dataset.from_list(rows)
    return with_concept_labels(data.select_columns("text"), human_labels(data, CONCEPTS).astype(np.float32), CONCEPTS)


def verdicts(rows: list[dict[str, str]], aspect: str) -> Dataset:
    return Dataset.from_list([{"text": row["text"], "label": row[aspect]} for row in rows if row[aspect] in VERDICTS])


def switches(wanted: tuple[str, str]) -> dict[str, str]:
    """Each aspect's wanted verdict is on, and its other one off."""
    chosen = {f"{aspect} {verdict}" for aspect, verdict in zip(ASPECTS, wanted, strict=True)}
    return {name: "on" if name in chosen else "off" for name in CONCEPTS}


def main() -> None:
    options = language_parser(__doc__).parse_args()
    train, validation, held_out = (
        read_rows(options.data / "cebab", s) for s in ("train", "validation", options.split)
    )
    judges = []
    for aspect in ASPECTS:
        judges.append(
            Judge.trained(options.cache, verdicts(train[JUDGE_START:][:JUDGE_ROWS], aspect), VERDICTS, TOKENS)
        )
        real = verdicts(held_out, aspect)
        accuracy = interval(np.array(VERDICTS)[judges[-1](list(real["text"]))] == np.array(real["label"]))
        print(f"The accuracy of the judge of the {aspect}: {accuracy}")

    data = labeled(train[: options.rows]), labeled(validation[:VALIDATION_ROWS])
    model, fluency = LanguageModels(options, "aspects", *data, CONCEPTS, TOKENS, exclusive=False).ours(), Fluency()
    prompts = [[model.processing_class.bos_token_id]] * options.samples
    rows = []
    for wanted in [None, *OPPOSED]:
        intervene = [wanted and switches(wanted)] * len(prompts)
        samples = sample(model, prompts, intervene, seed=options.seed, tokens=TOKENS, fewest_tokens=SAMPLE_TOKENS)
        texts = model.processing_class.batch_decode(samples, skip_special_tokens=True)
        found = np.array(VERDICTS)[np.stack([judge(texts) for judge in judges], axis=1)]
        quality = interval(*fluency([""] * len(texts), texts), statistic=perplexity, digits=1)
        variety = interval([1 - repeated_bigrams(tokens) for tokens in samples]), stem_share(texts)
        for pair in [wanted] if wanted else OPPOSED:
            name, obeyed = "{} food, {} service".format(*pair) + ("" if wanted else ", unsteered"), found == pair
            rows.append([name, interval(obeyed.all(1)), *(f"{x:.3f}" for x in obeyed.mean(0)), quality, *variety])
        if wanted:
            print(f"\n{name}:", *map(repr, texts[:8]), sep="\n")
    print_table(["samples", "both obeyed", *ASPECTS, *QUALITIES], rows)
    print(f"\nStrengths: {model.bottleneck.strength.tolist()} on, {model.bottleneck.off_strength.tolist()} off")


if __name__ == "__main__":
    main()

"""What `train` prints at the end."""

import numpy as np
from datasets import Dataset
from transformers import PreTrainedModel

from ..analysis.decisions import Decider
from ..analysis.overview import main_concepts
from ..analysis.reading import read_rows, reads_pictures
from ..data.columns import read_labels
from ..metrics import accuracy, f1_scores
from .output import printable


def print_summary(model: PreTrainedModel, validation: Dataset | None) -> None:
    config, names = model.config, model.config.class_names
    scores = dict.fromkeys(names, "")
    if validation is None:
        print("There were too few rows to hold any out, so there are no scores.")
    else:
        reading = read_rows(model, validation, "image" if reads_pictures(model) else "text")
        decider = Decider(model, flip=False)
        decisions = list(decider.decide(reading, decider.rule(None, len(validation))))
        predicted = np.array([np.isin(names, each.labels if config.multi_label else each.label) for each in decisions])  # type: ignore[arg-type]
        truth = read_labels(validation, "label", names) == 1
        f1 = f1_scores(predicted, truth)
        print(f"Accuracy {accuracy(predicted, truth):.3f}, macro F1 {np.nanmean(f1):.3f}", end=" ")
        print(f"on {len(validation):,} validation rows.")
        if cut := sum(bool(each.truncated) for each in decisions):
            print(f"{cut:,} of them were cut. To read more of each, raise --max-length or --max-windows.")
        scores = {
            name: f" (F1 {score:.3f} on {count:,} rows)" if count else " (no validation row)"
            for name, score, count in zip(names, f1, truth.sum(0), strict=True)
        }
    for name, concepts in main_concepts(model).items():
        print(f"\n{printable(name)}{scores[name]}")
        for concept, weight in concepts.items():
            print(f"  {weight:+6.2f}  {printable(concept)}")

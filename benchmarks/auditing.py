"""Whether the audit passes true models and flags false ones, on CEBaB and on birds."""

import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import set_seed

import cb_transformers as cbt
from cb_transformers.data.concept_labels import with_concept_labels
from cb_transformers.labeling.embeddings import DualEncoder
from cb_transformers.labeling.languages import ENGLISH

from .common import data_parser, print_table
from .concept_truth import human_labels
from .image_methods import Methods
from .image_sets import load_image_set
from .plain import train_quietly
from .reasons import Trial, cebab

TEXT_FIGURES = ["accuracy", "named_share", "reason_precision", "concept_auc_within_class"]
IMAGE_FIGURES = ["accuracy", "concept_agreement", "concept_agreement_gain"]

Case = tuple[str, str, Any, Dataset]


def taught_by_class(trial: Trial) -> Any:
    """The classifier of format 1, whose concepts the class loss trains too."""
    set_seed(0)
    concepts = trial.model().config.concepts
    model = cbt.CBLLMForSequenceClassification.from_backbone(
        ENGLISH.embedder, concepts, sorted(trial.train.unique("label")), format_version=1
    )
    args = cbt.CBTrainingArguments(str(trial.folder), save_strategy="no", concept_loss_weight=2)
    train_quietly(cbt.CBTrainer(model, args, train_dataset=cbt.score_concepts(trial.train, concepts)))
    return model.eval()


def text_cases(options: Namespace) -> Iterator[Case]:
    trial = cebab(options, options.data / "text")
    real, shuffled, bare = trial.model(), trial.model(), trial.held_out
    names = real.config.concept_names
    shuffled.config.concept_names = [names[index] for index in np.random.default_rng(0).permutation(len(names))]
    labeled = with_concept_labels(bare, human_labels(bare, names).astype(np.float32), names)
    for name, model in (("real", real), ("shuffled names", shuffled), ("taught by the class", taught_by_class(trial))):
        yield name, "human labels", model, labeled
        yield name, "the default scorer", model, bare
    yield "nonsense concepts", "the default scorer", trial.model("nonsense"), bare


def image_cases(options: Namespace) -> Iterator[Case]:
    data = load_image_set(options.data / "images" / "cub50", options.split)
    methods = Methods(data, DualEncoder(), "", seed=0)
    names = [attribute.name for attribute in data.attributes]
    labeled = with_concept_labels(data.held_out, data.human_labels, names)
    for name, at_random in (("fitted to captions", False), ("random directions", True)):
        model = methods.trained(at_random=at_random)
        yield name, "human labels", model, labeled
        yield name, "the dual encoder", model, data.held_out


def report(cases: Iterator[Case], figures: list[str], folder: Path | None) -> None:
    rows = []
    for name, judge, model, data in cases:
        start, audit = time.perf_counter(), cbt.audit(model, data)
        cells = [
            f"{each.value:.3f} ({each.interval[0]:.3f} to {each.interval[1]:.3f})" if each else "not measurable"
            for each in map(audit.figures.get, figures)
        ]
        rows.append([name, judge, *cells, ", ".join(audit.flags) or "none", f"{time.perf_counter() - start:.0f}"])
        if folder is not None:
            audit.save_html(folder / f"{name}, by {judge}.html")
    print_table(["model", "judged by", *figures, "flags", "seconds"], rows)


def main() -> None:
    parser = data_parser(__doc__, "the folder that holds text/cebab and images/cub50")
    parser.add_argument("--reports", type=Path, help="an existing folder for the HTML reports")
    parser.add_argument("--only", choices=["texts", "images"])
    options = parser.parse_args()
    if options.only != "images":
        report(text_cases(options), TEXT_FIGURES, options.reports)
    if options.only != "texts":
        report(image_cases(options), IMAGE_FIGURES, options.reports)


if __name__ == "__main__":
    main()

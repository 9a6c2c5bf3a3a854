"""`cb-transformers train`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

from datasets import Dataset
from transformers import set_seed

import cb_transformers as cbt

from ..concepts.concept_set import STRUCTURED_SUFFIXES
from ..concepts.scorers import automatic_concept_scorer
from ..data.columns import label_names, read_column
from ..data.holdout import hold_out
from ..data.labelled import labelled_data
from ..data.readers import TableFormat, read_table
from ..training.schedule import default_schedule
from . import options as o
from .models import choose_device, choose_scorer, choose_writer, default_max_length
from .output import note, plain_errors
from .summary import print_summary

DEFAULT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"


@plain_errors()
def train(
    data: o.Data,
    out: Annotated[Path, o.option(None, "The new or empty folder in which to save the model.")],
    task: Annotated[Literal["classify"], o.option(None, "What the model is to do.")] = "classify",
    eval_data: Annotated[
        str | None, o.option(o.DATA, "Validation rows; by default a tenth of DATA.", "--eval")
    ] = None,
    text_column: o.TextColumn = None,
    label_column: o.LabelColumn = None,
    label_separator: o.LabelSeparator = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    subset: o.Subset = None,
    split: o.Split = None,
    eval_split: Annotated[str | None, o.option(o.DATA, "The split of --eval: validation, else test.")] = None,
    concepts: Annotated[Path | None, o.option(o.CONCEPTS, "A file of concepts; by default they are proposed.")] = None,
    writer: o.Writer = None,
    scorer: o.Scorer = None,
    endpoint: o.Endpoint = None,
    api_key: o.ApiKey = None,
    concepts_per_class: o.PerClass = None,
    budget: Annotated[int | None, o.option(o.CONCEPTS, "The text-concept pairs to score: 8,000.", min=1)] = None,
    backbone: Annotated[str, o.option(o.TRAINING, "A Hub name or a folder.")] = DEFAULT_BACKBONE,
    recipe: Annotated[Literal["default", "published"], o.option(o.TRAINING, "Ours, or the paper's.")] = "default",
    epochs: Annotated[int | None, o.option(o.TRAINING, "By default 3, or more on a small table.", min=1)] = None,
    learning_rate: Annotated[float, o.option(o.TRAINING, "The backbone's.", min=0)] = 1e-4,
    max_length: Annotated[int | None, o.option(o.TRAINING, "The tokens read at once: 256.", min=2)] = None,
    max_windows: Annotated[int, o.option(o.TRAINING, "Read a longer text in up to this many windows.", min=1)] = 1,
    balance: Annotated[
        bool, o.option(o.TRAINING, "Let rare classes count as much as common ones.", "--balance")
    ] = False,
    head_concepts_per_class: Annotated[
        int | None, o.option(o.TRAINING, "The most concepts on which a class may depend.", min=1)
    ] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
) -> None:
    """Train a classifier on a table of texts and labels, and print its scores and main concepts."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out} is not an empty folder. Choose another --out.")
    listed = None
    if concepts is not None:
        listed = cbt.ConceptSet.load(concepts, "utf-8" if concepts.suffix.lower() in STRUCTURED_SUFFIXES else encoding)
    form = TableFormat(text_column or (), label_column, label_separator, encoding, sheet, subset)
    table = read_table(data, form, [split or "train"])
    rows = labelled_data(table, form, concepts=listed.names if listed else ())
    labels = label_names(rows, "label")
    multi_label = any(len(each) != 1 for each in read_column(rows, "label"))
    if eval_data is None:
        rows, validation = hold_out(rows, seed)
    else:
        held_out = read_table(eval_data, form, [eval_split] if eval_split else ["validation", "test"])
        validation = labelled_data(held_out, form, classes=labels)
    text_columns = [table.header[column] for column in table.text_columns(form.text_columns)]
    note(f"Training on {len(rows):,} texts from {text_columns} in {len(labels)} classes.")

    where = choose_device(device)
    chat = choose_writer(writer, endpoint, api_key, where)
    args = cbt.CBTrainingArguments(
        str(out),
        **default_schedule(len(rows), where, epochs),
        learning_rate=learning_rate,
        max_length=max_length or default_max_length(backbone),
        class_weights="balanced" if balance else None,
        head_concepts_per_class=head_concepts_per_class,
        disable_tqdm=False,
        seed=seed,
    )

    def build_trainer(concepts: cbt.ConceptSet, rows: Dataset | None) -> "cbt.CBTrainer":
        set_seed(seed)
        model = cbt.CBLLMForSequenceClassification.from_backbone(
            backbone,
            concepts,
            labels,
            problem_type="multi_label_classification" if multi_label else None,
            recipe=recipe,
            max_windows=max_windows,
            text_columns=text_columns,
        )
        return cbt.CBTrainer(model, args, train_dataset=rows, eval_dataset=validation)

    # A trainer without rows refuses a backbone, a length or a folder that cannot work, before the slow steps.
    length = build_trainer(listed or cbt.ConceptSet(labels), None).recipe.max_length
    judge = choose_scorer(scorer, chat, where, length, max_windows)
    if listed is None:
        listed = cbt.propose_concepts(
            rows, writer=chat, scorer=judge, concepts_per_class=concepts_per_class, seed=seed
        )
    if recipe == "published" and scorer is None:
        judge = automatic_concept_scorer(where)
    rows = cbt.score_concepts(rows, listed, scorer=judge, budget=budget, seed=seed)
    del chat, judge  # their memory is better spent on training

    trainer = build_trainer(listed, rows)
    with redirect_stdout(sys.stderr):  # where the Trainer prints its logs
        trainer.train()
    trainer.save_model()
    if concepts is None:
        listed.save(out / "concepts.yaml")
    print_summary(trainer.model, validation)
    note(f"Saved the model in {out}.")

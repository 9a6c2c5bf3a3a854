"""`cb-transformers audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import cb_transformers as cbt

from ..analysis.reading import reads_pictures
from ..data.picture_loading import ANY_SPLIT, with_attribute_labels
from ..data.table import TableFormat
from ..models.configuration_concepts import ConceptConfig
from . import options as o
from .inputs import read_model_rows, refuse_flags
from .models import load_config, load_model
from .output import check_html, note, plain_errors


@plain_errors()
@o.table_flags()
def audit(
    model: Annotated[str, typer.Argument(help="A trained model's folder or Hub name.")],
    data: Annotated[str, typer.Argument(help="Labelled rows that the model did not train on.")],
    train: Annotated[
        str | None, o.option(None, "Training rows, on which to fit the controls.", metavar="DATA")
    ] = None,
    as_json: Annotated[bool, o.option(None, "Write one JSON object, in place of text.", "--json")] = False,
    html: o.Html = None,
    update_card: Annotated[bool, o.option(None, "Save the figures in the model's card.", "--update-card")] = False,
    scorer: Annotated[
        str, o.option(o.CONCEPTS, "The model that judges where DATA has no concept labels, or 'none'.")
    ] = "auto",
    budget: Annotated[int, o.option(o.CONCEPTS, "The text-concept pairs that it scores.", min=1)] = 2000,
    attribute_labels: o.AttributeLabels = None,
    samples: Annotated[int, o.option(None, "A language model's texts per concept and setting.", min=0)] = 32,
    backbone: Annotated[str | None, o.option(None, "A language model's backbone, if it has moved.")] = None,
    max_rows: Annotated[int, o.option(o.DATA, "The most rows to read, and twice as many of --train.", min=2)] = 2000,
    split: o.Split = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    *,
    form: TableFormat,
) -> None:
    """Measure how far a model's explanations deserve trust."""
    check_html(html)
    load_config(model, ConceptConfig, "model")
    if update_card and not Path(model).is_dir():
        raise ValueError(f"--update-card needs a model's folder, and {model} is none.")
    audited = load_model(model, device)
    rows = read_model_rows(data, form, [split] if split else ANY_SPLIT, audited)
    if not reads_pictures(audited):
        refuse_flags({"attribute_labels": attribute_labels}, f"{model} reads texts")
    elif attribute_labels is not None:
        rows = with_attribute_labels(rows, attribute_labels, form, audited.config.concept_names)
    report = cbt.audit(
        audited,
        rows,
        train_data=None if train is None else read_model_rows(train, form, ["train"], audited),
        scorer=None if scorer.lower() == "none" else scorer,
        budget=budget,
        samples=samples,
        backbone=backbone,
        max_rows=max_rows,
        seed=seed,
    )
    print(json.dumps(report.to_dict()) if as_json else report)
    if html is not None:
        report.save_html(html)
        note(f"Wrote the report to {html}.")
    if update_card:
        audited.save_pretrained(model)

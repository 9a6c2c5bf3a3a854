"""`cb-transformers export`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import cb_transformers as cbt

from ..models.configuration_concepts import ClassifierConfig
from . import options as o
from .models import load_config, load_model
from .output import note, plain_errors, refuse_existing


@plain_errors()
def export(
    model: Annotated[str, typer.Argument(help="A trained classifier's folder or Hub name.")],
    out: Annotated[Path, o.option(None, "The new ONNX file.")],
) -> None:
    """Write a classifier as an ONNX graph, with its concepts as an output and the intervention as an input."""
    refuse_existing(out, "--out")
    load_config(model, ClassifierConfig, "classifier")
    out.parent.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        cbt.export_onnx(load_model(model, "cpu").float(), out)
    note(f"Wrote {out}. It takes what the tokenizer or the image processor in {model} gives.")

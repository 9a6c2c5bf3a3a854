"""`cb-transformers edit`."""

from pathlib import Path
from typing import Annotated

import typer

import cb_transformers as cbt

from ..analysis.reading import writes_text
from ..data.table import TableFormat
from ..models.configuration_concepts import ConceptConfig
from . import options as o
from .inputs import read_model_rows, refuse_flags
from .interventions import known_spelling
from .models import load_config, load_model
from .output import note, plain_errors, printable
from .runs import check_out


@plain_errors()
@o.table_flags()
def edit(
    model: Annotated[str, typer.Argument(help="A trained model's folder or Hub name.")],
    out: Annotated[Path, o.option(None, "The new or empty folder in which to save the edited model.")],
    remove: Annotated[list[str] | None, o.option(None, "A concept to hold at 0. Repeatable.", metavar="NAME")] = None,
    restore: Annotated[
        list[str] | None, o.option(None, "A concept to bring back. Repeatable.", metavar="NAME")
    ] = None,
    refit: Annotated[str | None, o.option(None, "Then fit the head again on these rows.", metavar="DATA")] = None,
    overwrite: o.Overwrite = False,
    split: o.Split = None,
    device: o.Device = None,
    *,
    form: TableFormat,
) -> None:
    """Remove concepts from a model or restore them, and print those that are then removed."""
    if not (remove or restore or refit):
        raise ValueError("There is nothing to do. Pass --remove, --restore or --refit.")
    check_out(out, overwrite)
    names = load_config(model, ConceptConfig, "model").concept_names
    removing, restoring = ([known_spelling(name, names) for name in each or ()] for each in (remove, restore))
    for name in (name for name in removing if name in restoring):
        raise ValueError(f"The concept {name!r} cannot be both removed and restored.")
    edited = load_model(model, device)
    if writes_text(edited):
        refuse_flags({"refit": refit}, "a language model has no sparse head")
    edited.restore_concepts(restoring)
    edited.remove_concepts(removing)
    if refit is not None:
        cbt.fit_head(edited, read_model_rows(refit, form, [split or "train"], edited))
    edited.save_pretrained(out)
    for name in edited.removed_concepts:
        print(printable(name))
    note(f"Saved the model in {out}, with {len(edited.removed_concepts)} of {len(names)} concepts removed.")

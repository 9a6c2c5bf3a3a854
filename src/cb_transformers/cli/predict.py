"""`cb-transformers predict`."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from transformers import AutoConfig, AutoModel, PreTrainedModel

from ..analysis.decisions import Decision, decide
from ..data.columns import as_text, fold, is_empty
from ..data.readers import HUB_NAME, TableFormat, read_table
from ..data.table import Table
from ..models import CBLLMSequenceClassificationConfig
from . import options as o
from .models import choose_device
from .output import cell, note, plain_errors, printable


@plain_errors()
def predict(
    model: Annotated[str, typer.Argument(help="A trained classifier's folder or Hub name.")],
    data: Annotated[str | None, typer.Argument(help=o.DATA_HELP)] = None,
    text: Annotated[str | None, o.option(None, "One text, in place of DATA.")] = None,
    intervene: Annotated[
        list[str] | None, o.option(None, "Set a concept to a number, on or off. Repeatable.", metavar="NAME=VALUE")
    ] = None,
    as_json: Annotated[bool, o.option(None, "Write a JSON line per row, in place of CSV.", "--json")] = False,
    top: Annotated[int, o.option(None, "The most concepts to list for a row.", min=0)] = 5,
    text_column: o.TextColumn = None,
    id_column: Annotated[str | None, o.option(o.DATA, "A column to copy into the results, as `id`.")] = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    subset: o.Subset = None,
    split: o.Split = None,
    device: o.Device = None,
) -> None:
    """Classify texts, and say which concepts decided. Results keep the order and number of the rows."""
    if (data is None) == (text is None):
        raise ValueError("Give either DATA or --text.")
    if text is not None and is_empty(text):
        raise ValueError("--text is empty.")
    if not os.path.isdir(model) and not re.fullmatch(HUB_NAME, model):
        raise FileNotFoundError(f"There is no folder {model}.")
    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    if not isinstance(config, CBLLMSequenceClassificationConfig):
        raise ValueError(f"{model} is a {config.model_type!r} model, not a concept bottleneck text classifier.")
    trained_on = config.text_columns or []
    if data is None:
        table = Table("--text", ["text"], [[text]], [1])
    else:
        form = TableFormat(
            [*(text_column or trained_on), *filter(None, [id_column])], None, None, encoding, sheet, subset
        )
        table = read_table(data, form, [split] if split else ["test", "validation", "train"])
    if not text_column and data is not None and any(table.find(name) is not None for name in trained_on):
        text_column = trained_on
    texts = table.texts(table.text_columns(text_column or ()))
    ids = None if id_column is None else table.cells(table.require(id_column, "--id-column"))
    ids = ids and ["" if is_empty(value) else as_text(value) for value in ids]

    classifier = AutoModel.from_pretrained(model).to(choose_device(device))
    settings = _parse_interventions(intervene or [], config.concept_names)
    classifier.bottleneck.rule(settings, 1, config.concept_names)  # refuses a bad one before anything is written
    decisions = _decisions(classifier, table, texts, settings, top)
    if as_json:
        _write_json(decisions, ids)
    elif data is None:
        _write_explanation(next(filter(None, list(decisions))))
    else:
        _write_csv(decisions, texts, ids)


def _parse_interventions(settings: Sequence[str], names: Sequence[str]) -> dict[str, float | str]:
    parsed: dict[str, float | str] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.rpartition("="))
        if not equals:
            raise ValueError(f"--intervene takes NAME=VALUE, where the value is a number, on or off; got {setting!r}.")
        alike = [known for known in names if fold(known) == fold(name)]
        name = alike[0] if len(alike) == 1 else name
        if name in parsed:
            raise ValueError(f"--intervene sets the concept {name!r} twice.")
        try:
            parsed[name] = float(value)
        except ValueError:
            parsed[name] = value
    return parsed


def _decisions(
    model: PreTrainedModel, table: Table, texts: Sequence[str], intervene: dict[str, Any], top: int
) -> Iterator[Decision | None]:
    """A decision per row, or None for a row without a text."""
    decisions, cut = decide(model, list(filter(None, texts)), intervene or None, top), 0
    for text in texts:
        decision = next(decisions) if text else None
        cut += bool(decision and decision.truncated)
        yield decision
    if cut:
        note(f"{cut:,} of {len(texts):,} texts were cut to the length that the model was trained on.")
    if empty := texts.count(""):
        note(f"{empty:,} of {len(texts):,} rows have no text, so no label. The first: {table.place(texts.index(''))}.")


def _write_json(decisions: Iterable[Decision | None], ids: Sequence[str] | None) -> None:
    nothing: dict[str, Any] = dict.fromkeys(["label", "score", "logit", "bias", "remainder"]) | {"concepts": []}
    for row, decision in enumerate(decisions):
        print(json.dumps(({"id": ids[row]} if ids else {}) | (decision.to_dict() if decision else nothing)))


def _write_csv(decisions: Iterable[Decision | None], texts: Sequence[str], ids: Sequence[str] | None) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["id" if ids else "text", "label", "score", "concepts"])
    for key, decision in zip(ids or texts, decisions, strict=True):
        cells = ["", "", ""]
        if decision:
            label = decision.label if decision.labels is None else "; ".join(decision.labels)
            reasons = "; ".join(f"{each.name} ({each.contribution:+.2f})" for each in decision.concepts)
            cells = [label, f"{decision.score:.4f}", reasons]
        writer.writerow(map(cell, [key, *cells]))


def _write_explanation(decision: Decision) -> None:
    if decision.labels is not None:
        print(printable(f"Labels: {'; '.join(decision.labels) or 'none'}. The likeliest:"))
    print(f"{printable(decision.label)} ({decision.score:.1%})")
    for each in decision.concepts:
        print(f"  {each.contribution:+6.2f}  {printable(each.name)} (activation {each.activation:.2f})")
    print(f"  {decision.remainder:+6.2f}  the other concepts\n  {decision.bias:+6.2f}  bias")

"""`cb-transformers predict`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..analysis.decisions import Decision, decide, decide_embedded
from ..concepts.picture_embeddings import BATCH_SIZE, PictureEmbedder
from ..data.columns import as_text, is_empty
from ..data.picture_loading import ANY_SPLIT, read_data
from ..data.pictures import Pictures
from ..data.readers import TableFormat, read_table
from ..data.table import Table
from ..models import CBLLMSequenceClassificationConfig, VIRALConfig
from . import options as o
from .inputs import refuse_flags
from .interventions import parse_interventions
from .models import load_config, load_model
from .output import note, plain_errors
from .results import write_csv, write_explanation, write_json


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
    """Classify texts or pictures, and say which concepts decided. Results keep the order and number of the rows."""
    if (data is None) == (text is None):
        raise ValueError("Give either DATA or --text.")
    if text is not None and is_empty(text):
        raise ValueError("--text is empty.")
    config = load_config(model, CBLLMSequenceClassificationConfig | VIRALConfig, "classifier")
    settings = parse_interventions(intervene or [], config.concept_names)
    form = TableFormat(encoding=encoding, sheet=sheet, subset=subset)

    def load() -> PreTrainedModel:
        classifier = load_model(model, device)
        classifier.bottleneck.rule(settings, 1, config.concept_names)  # refuses a bad one before anything is written
        return classifier

    if isinstance(config, VIRALConfig):
        refuse_flags({"text": text, "text_column": text_column, "id_column": id_column}, f"{model} reads pictures")
        rows = read_data(str(data), form, [split] if split else [], labelled=False)
        if isinstance(rows, Table):
            raise ValueError(f"{model} reads pictures, and {data} has no column `image` or `path` that names some.")
        pictures = Pictures(rows)
        paths = [path or f"row {row}" for row, path in enumerate(pictures.paths())]
        write = write_json if as_json else write_csv
        return write(_picture_decisions(load(), pictures, settings, top), "path", paths)

    trained_on = config.text_columns or []
    if data is None:
        table = Table("--text", ["text"], [[text]], [1])
    else:
        form.text_columns = [*(text_column or trained_on), *filter(None, [id_column])]
        table = read_table(data, form, [split] if split else ANY_SPLIT)
    if not text_column and data is not None and any(table.find(name) is not None for name in trained_on):
        text_column = trained_on
    texts = table.texts(table.text_columns(text_column or ()))
    ids = None if id_column is None else table.cells(table.require(id_column, "--id-column"))
    ids = ids and ["" if is_empty(value) else as_text(value) for value in ids]

    decisions = _decisions(load(), table, texts, settings, top)
    if as_json:
        write_json(decisions, "id", ids)
    elif data is None:
        write_explanation(next(filter(None, list(decisions))))
    else:
        write_csv(decisions, "id" if ids else "text", ids or texts)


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


def _picture_decisions(
    model: PreTrainedModel, pictures: Pictures, intervene: dict[str, Any], top: int
) -> Iterator[Decision | None]:
    """A decision per picture, or None for one that cannot be read. Such a one is named, and fails the command."""
    embedder, broken = PictureEmbedder.of(model), 0
    for start in tqdm(range(0, len(pictures), BATCH_SIZE), desc="Predicting", unit="batch", delay=2, leave=False):
        rows, opened = range(start, min(start + BATCH_SIZE, len(pictures))), {}
        for row in rows:
            try:
                opened[row] = embedder.pixels(pictures.open(row))
            except ValueError as error:
                note(str(error))
                broken += 1
        decisions = decide_embedded(model, embedder.compute(opened.values()), intervene or None, top) if opened else []
        yield from map(dict(zip(opened, decisions, strict=True)).get, rows)
    if broken:
        raise ValueError(f"{broken:,} of {len(pictures):,} pictures could not be read, and have no label.")

"""`cb-transformers predict`."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm.auto import tqdm

from ..analysis.decisions import Decider
from ..analysis.explaining import Explanations, explain_pictures, explain_texts
from ..data.columns import as_text, is_empty
from ..data.picture_loading import ANY_SPLIT, read_data
from ..data.pictures import Pictures
from ..data.readers import read_chunks
from ..data.table import Table, TableFormat
from ..models import CBLLMSequenceClassificationConfig, VIRALConfig
from . import options as o
from .inputs import refuse_flags, with_trained_columns
from .interventions import parse_interventions
from .models import load_config, load_model
from .output import check_html, note, plain_errors
from .results import Result, write_csv, write_json

HTML_ROWS = 1000


@plain_errors()
@o.table_flags("label_column", "label_separator")
def predict(
    model: Annotated[str, typer.Argument(help="A trained classifier's folder or Hub name.")],
    data: Annotated[str | None, typer.Argument(help=o.DATA_HELP)] = None,
    text: Annotated[str | None, o.option(None, "One text, in place of DATA.")] = None,
    intervene: Annotated[
        list[str] | None, o.option(None, "Set a concept to a number, on or off. Repeatable.", metavar="NAME=VALUE")
    ] = None,
    as_json: Annotated[bool, o.option(None, "Write a JSON line per row, in place of CSV.", "--json")] = False,
    html: o.Html = None,
    top: Annotated[int, o.option(None, "The most concepts to list for a row.", min=0)] = 5,
    words: Annotated[
        bool | None, o.option(None, "Find the words that raised each concept, which is slow. By default for --text.")
    ] = None,
    id_column: Annotated[str | None, o.option(o.DATA, "A column to copy into the results, as `id`.")] = None,
    split: o.Split = None,
    device: o.Device = None,
    *,
    form: TableFormat,
) -> None:
    """Classify texts or pictures, and say which concepts decided. Results keep the order and number of the rows."""
    if (data is None) == (text is None):
        raise ValueError("Give either DATA or --text.")
    if text is not None and is_empty(text):
        raise ValueError("--text is empty.")
    check_html(html)
    config = load_config(model, CBLLMSequenceClassificationConfig | VIRALConfig, "classifier")
    settings = parse_interventions(intervene or [], config.concept_names)

    def load() -> Decider:
        decider = Decider(load_model(model, device), top, flip=as_json or html is not None or data is None)
        decider.rule(settings, 1)  # refuses a bad one before anything is written
        return decider

    broken: list[Exception] = []
    if isinstance(config, VIRALConfig):
        unused = {
            "text": text,
            "text_column": form.text_columns or None,
            "id_column": id_column,
            "words": words or None,
        }
        refuse_flags(unused, f"{model} reads pictures")
        rows = read_data(str(data), form, [split] if split else [], labelled=False)
        if isinstance(rows, Table):
            raise ValueError(f"{model} reads pictures, and {data} has no column `image` or `path` that names some.")
        pictures = Pictures(rows)
        note(f"Read {len(pictures):,} pictures of {data}.")
        key, results = "path", _picture_results(load(), pictures, settings, broken)
    else:
        chunks: Iterator[Table] = iter([Table("--text", ["text"], [[text]], [1], named=False)])
        if data is None:
            refuse_flags({"text_column": form.text_columns or None, "id_column": id_column}, "there is no table")
        else:
            form = with_trained_columns(form, config)
            chunks = read_chunks(data, form, form.needs(labelled=False), [split] if split else ANY_SPLIT)
        first = next(chunks)
        _columns(first, form, id_column)  # refuses missing ones before the model is loaded
        with_words = data is None if words is None else words
        results = _text_results(load(), chain([first], chunks), form, id_column, settings, with_words)
        key = "id" if id_column is not None else "" if as_json else "text"

    if html is not None:
        results = _also_as_html(results, html)
    if data is None and not as_json:
        [(_, explanation)] = results
        print(explanation)
    else:
        (write_json if as_json else write_csv)(results, key)
    if broken:
        raise ValueError(f"{len(broken):,} of {len(pictures):,} pictures could not be read, and have no label.")


def _columns(table: Table, form: TableFormat, id_column: str | None) -> tuple[list[int], int | None]:
    return table.text_columns(form.text_columns), None if id_column is None else table.require(
        id_column, "--id-column"
    )


def _text_results(
    decider: Decider,
    chunks: Iterable[Table],
    form: TableFormat,
    id_column: str | None,
    intervene: dict[str, Any],
    words: bool,
) -> Iterator[Result]:
    """Each row's id or else its text, and its decision. A row without a text keeps its place."""
    rows = cut = empty = 0
    for table in chunks:
        columns, ids = _columns(table, form, id_column)
        keys = texts = table.texts(columns)
        if ids is not None:
            keys = ["" if is_empty(value) else as_text(value) for value in table.cells(ids)]
        if not empty and "" in texts:
            first_empty = table.place(texts.index(""))
        rows, empty = rows + len(texts), empty + texts.count("")
        decisions = explain_texts(decider, list(filter(None, texts)), intervene, words)
        for key, text in zip(keys, texts, strict=True):
            decision = next(decisions) if text else None
            cut += bool(decision and decision.truncated)
            yield key, decision
    if table.source != "--text":
        note(
            f"Read {rows:,} rows of {table.source}: texts in {' and '.join(repr(table.header[at]) for at in columns)}."
        )
    if cut:
        note(f"{cut:,} of {rows:,} texts were cut to the length that the model was trained on.")
    if empty:
        note(f"{empty:,} of {rows:,} rows have no text, so no label. The first: {first_empty}.")


def _picture_results(
    decider: Decider, pictures: Pictures, intervene: dict[str, Any], broken: list[Exception]
) -> Iterator[Result]:
    """A picture that cannot be read keeps its row. It is named, and its error is added to `broken`."""

    def skip(error: Exception) -> None:
        note(str(error))
        broken.append(error)

    decisions = explain_pictures(decider, pictures, intervene, skip=skip)
    paths = tqdm(pictures.paths(), desc="Predicting", delay=2, leave=False)
    for row, (path, decision) in enumerate(zip(paths, decisions, strict=True)):
        yield path or f"row {row}", decision


def _also_as_html(results: Iterable[Result], file: Path) -> Iterator[Result]:
    shown, count = Explanations(), 0
    for key, decision in results:
        count += 1
        if decision and len(shown) < HTML_ROWS:
            shown.append(decision)
        yield key, decision
    shown.save_html(file)
    note(f"Wrote {len(shown):,} of {count:,} rows to {file}.")

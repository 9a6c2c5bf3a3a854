"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ..data.table import TableFormat

DATA, CONCEPTS, PICTURES, TRAINING = "Data", "Concepts", "Pictures", "Training"
DATA_HELP = "A CSV, TSV, JSON, JSON Lines, Parquet, Excel or text file, a folder of pictures, or a Hub data set."


def option(panel: str | None, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **settings)


Data = Annotated[str, Argument(help=DATA_HELP)]
Split = Annotated[str | None, option(DATA, "The split of a Hub data set or a folder.")]

Writer = Annotated[str | None, option(CONCEPTS, "The chat model that writes concepts; by default a small local one.")]
Scorer = Annotated[
    str | None, option(CONCEPTS, "'entailment' (the default), 'cosine', 'chat' (the writer), or an entailment model.")
]
Endpoint = Annotated[
    str | None, option(CONCEPTS, "Send texts to this OpenAI-compatible URL, at which --writer names the model.")
]
PerClass = Annotated[int | None, option(CONCEPTS, "The most concepts to propose for a class.", min=1)]

Backbone = Annotated[str | None, option(None, "A Hub name or a folder: MiniLM, SigLIP or SmolLM2-135M.")]
ConceptsFrom = Annotated[
    Literal["captions", "attributes", "classes"] | None,
    option(PICTURES, "By default the attributes, if the pictures are labelled with some, and else captions."),
]
AttributeLabels = Annotated[
    Path | None, option(PICTURES, "A table with a row per picture or per class, and a column per attribute.")
]
Captioner = Annotated[str | None, option(PICTURES, "BLIP, or a chat model that sees; by default a small local one.")]
CaptionPrompt = Annotated[str | None, option(PICTURES, "What to ask that chat model about each picture.")]
CaptionsPerClass = Annotated[int | None, option(PICTURES, "How many pictures of a class it describes: 10.", min=1)]
Rationales = Annotated[Path | None, option(PICTURES, "Write each picture's scored phrases here, as JSON lines.")]

Html = Annotated[Path | None, option(None, "Also write one HTML file that needs nothing else.")]
Overwrite = Annotated[bool, option(None, "Replace a model in --out. Other files there stay.", "--overwrite")]
Seed = Annotated[int, option(None, "The seed of every random choice.", min=0, max=2**32 - 1)]
Device = Annotated[str | None, option(None, "Such as cpu or cuda; by default the best at hand.")]

TABLE_FLAGS = {
    "text_columns": Annotated[
        list[str] | None, option(DATA, "The column of texts. Repeat it to join several.", "--text-column")
    ],
    "label_column": Annotated[str | None, option(DATA, "The column of labels.")],
    "label_separator": Annotated[
        str | None, option(DATA, "What stands between the labels of a text that has several.")
    ],
    "encoding": Annotated[str | None, option(DATA, "The encoding of text files: utf-8.")],
    "sheet": Annotated[str | None, option(DATA, "The sheet of an Excel workbook.")],
    "subset": Annotated[str | None, option(DATA, "The configuration of a Hub data set.")],
    "header_row": Annotated[
        int | None, option(DATA, "The header's line. With 0 there is none, and columns are called 1, 2, ...", min=0)
    ],
    "separator": Annotated[str | None, option(DATA, "What stands between cells: one character, or tab.")],
    "quote": Annotated[str | None, option(DATA, """What stands around a cell: ", ' or none.""")],
}


def table_flags(*unused: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags that say how to read a table, and pass them to it as `form`."""
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in TABLE_FLAGS.items()
        if name not in unused
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_form(**given: Any) -> None:
            settings = {flag.name: value for flag in flags if (value := given.pop(flag.name)) is not None}
            command(form=TableFormat(**settings), **given)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "form"]
        with_form.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return with_form

    return decorate

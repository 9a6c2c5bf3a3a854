"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

DATA, CONCEPTS, PICTURES, TRAINING = "Data", "Concepts", "Pictures", "Training"
DATA_HELP = "A CSV, TSV, JSON, JSON Lines, Parquet, Excel or text file, a folder of pictures, or a Hub data set."


def option(panel: str | None, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **settings)


Data = Annotated[str, Argument(help=DATA_HELP)]
TextColumn = Annotated[list[str] | None, option(DATA, "The column of texts. Repeat it to join several.")]
LabelColumn = Annotated[str | None, option(DATA, "The column of labels.")]
LabelSeparator = Annotated[str | None, option(DATA, "What stands between the labels of a text that has several.")]
Encoding = Annotated[str, option(DATA, "The encoding of text files.")]
Sheet = Annotated[str | None, option(DATA, "The sheet of an Excel workbook.")]
Subset = Annotated[str | None, option(DATA, "The configuration of a Hub data set.")]
Split = Annotated[str | None, option(DATA, "The split of a Hub data set or a folder.")]

Writer = Annotated[str | None, option(CONCEPTS, "The chat model that writes concepts; by default a small local one.")]
Scorer = Annotated[
    str | None, option(CONCEPTS, "'entailment' (the default), 'cosine', 'chat' (the writer), or an entailment model.")
]
Endpoint = Annotated[
    str | None, option(CONCEPTS, "Send texts to this OpenAI-compatible URL, at which --writer names the model.")
]
ApiKey = Annotated[str | None, option(CONCEPTS, "The endpoint's key.", envvar="CB_TRANSFORMERS_API_KEY")]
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

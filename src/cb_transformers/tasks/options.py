"""The keywords of `train` and `draft_concepts`, from which the command line makes its flags."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..concepts import STRUCTURED_SUFFIXES, ConceptSet, ConceptsLike
from ..data.sources import Source
from ..data.table import TableFormat, data_option, option

Function = TypeVar("Function", bound=Callable[..., Any])
Location = str | os.PathLike

general_option = partial(option, group="Options")
concept_option = partial(option, group="Concepts")
image_option = partial(option, group="Images")
training_option = partial(option, group="Training")


@dataclass(kw_only=True)
class ConceptOptions(TableFormat):
    """How to read labeled data, and propose concepts for it."""

    writer: Any = concept_option(
        "The chat model that writes concepts: a small local one. Without DATA it writes examples: the backbone.",
        type=str | None,
    )
    scorer: Any = concept_option(
        "'entailment' (the default), 'cosine', 'chat' (the writer), or an entailment model.", type=str | None
    )
    endpoint: str | None = concept_option(
        "Send texts to this OpenAI-compatible URL, at which `writer` names the model."
    )
    concepts_per_class: int | None = concept_option("The most concepts to propose for a class.", least=1)
    rounds: int | None = concept_option("The most rounds in which to propose concepts for texts: 4.", least=1)
    budget: int | None = concept_option(
        "The pairs to score: 12,000 to propose and again to label a classifier's texts, else 8,000.", least=1
    )
    teacher: Location | None = concept_option(
        "A text classifier whose answers to learn and explain. The texts then need no labels.", type=str | None
    )
    task: str = general_option("'classify'; 'regress' for a number; 'generate' for a language model.", "classify")
    concepts_from: Literal["captions", "attributes", "classes"] | None = image_option(
        "By default the attributes, if the images are labeled with some, and else captions."
    )
    attribute_labels: Location | None = image_option(
        "A table with a row per image or per class, and a column per attribute.", type=Path | None
    )
    captioner: str | None = image_option("BLIP, or a chat model that sees; by default a small local one.")
    caption_prompt: str | None = image_option("What to ask that chat model about each image.")
    captions_per_class: int | None = image_option(
        "How many images of a class it describes: 10, or 200 in all.", least=1
    )
    rationales: Location | None = image_option(
        "Write each image's scored phrases here, as JSON lines.", type=Path | None
    )
    backbone: Any = general_option("A Hub name or a folder: MiniLM, SigLIP or SmolLM2-135M.", type=str | None)
    seed: int = general_option("The seed of every random choice.", 0, least=0)
    device: str | None = general_option("Such as cpu or cuda:1; by default the best at hand.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed >= 2**32:
            raise ValueError(f"`seed` must be below {2**32:,}, got {self.seed}.")
        if self.concepts_from not in (None, "captions", "attributes", "classes"):
            raise ValueError(f"`concepts_from` must be captions, attributes or classes, got {self.concepts_from!r}.")


@dataclass(kw_only=True)
class TrainOptions(ConceptOptions):
    """All that `train` takes beside its data and its folder."""

    overwrite: bool = general_option("Replace a model in `out`. Other files there stay.", False)
    eval: Source | None = data_option("Validation rows; by default a tenth of the data.", type=str | None)
    eval_split: str | None = data_option("The split of `eval`: validation, else test.")
    concepts: Location | ConceptsLike | None = concept_option(
        "The concepts, or a file of them; by default they are proposed.", type=Path | None
    )
    corrections: Source | None = concept_option(
        "A table of people's answers, with the columns text or path, concept and value.", type=str | None
    )
    start_from: Location | None = training_option(
        "A classifier or a frozen language model to go on from. Only new or reworded concepts train.",
        type=str | None,
    )
    concepts_per_image: int | None = image_option("The most concepts that are active: 10.", least=1)
    alignment_weight: float | None = image_option("The paper's lambda: 0.75.", least=0)
    gate_temperature: float | None = image_option("The paper's tau: 0.5.", least=1e-3)
    recipe: Literal["default", "published", "frozen"] = training_option(
        "Ours; the paper's; or for a language model, one that leaves the backbone as it is.", "default"
    )
    epochs: int | None = training_option("3 for texts, 20 for images, 1 to generate; more on few rows.", least=1)
    learning_rate: float | None = training_option("A text backbone's: by default, one that suits its size.", least=0)
    max_length: int | None = training_option("The tokens read at once: 256.", least=2)
    max_windows: int | None = training_option("Cut a text after this many windows: 256, and 4 in training.", least=1)
    named_only: bool = training_option("Give no label where the concepts do not decide.", False)
    balance: bool = training_option("Let rare classes count as much as common ones.", False)
    head_concepts_per_class: int | None = training_option("The most concepts on which a class may depend.", least=1)

    def given(self, *names: str) -> dict[str, Any]:
        """Those of `names`, or of all options, that differ from their defaults."""
        values = {each.name: (getattr(self, each.name), each.default) for each in fields(self)}
        return {
            name: value
            for name, (value, default) in values.items()
            if (name in names or not names) and (value is not None if default is None else value != default)
        }

    def listed_concepts(self) -> ConceptSet | None:
        if not isinstance(self.concepts, str | os.PathLike):
            return None if self.concepts is None else ConceptSet(self.concepts)
        is_structured = Path(self.concepts).suffix.lower() in STRUCTURED_SUFFIXES
        return ConceptSet.load(self.concepts, "utf-8" if is_structured else self.encoding)


def takes_options(options: type) -> Callable[[Function], Function]:
    """Spell out a function's `**options` in its signature, and in its docstring in the place of that entry."""

    def decorate(function: Function) -> Function:
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(each.name, kind, default=each.default) for each in fields(options)]
        function.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *added])  # type: ignore[attr-defined]
        entries = "\n".join(f"        {each.name}: {each.metadata['help']}" for each in fields(options))
        function.__doc__ = re.sub(r" +\*\*options: .*", lambda _: entries, function.__doc__ or "")
        return function

    return decorate

"""What the configs of all the models have in common."""

import copy
import dataclasses
import difflib
import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

MAX_CONCEPTS, MAX_CHARACTERS = 50_000, 2000

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Concept:
    """A concept is addressed by its `name`, scored by its `description` if it has one, and listed under `classes`.

    Example:
        ```python
        cbt.Concept("slow", "The wait was long.", classes=("negative",))
        ```
    """

    name: str
    description: str | None = None
    classes: tuple[str, ...] = ()


def closest_names(name: object, names: Sequence[str]) -> str:
    """The end of a message about an unknown name: what the writer may have meant."""
    by_folded = {candidate.casefold(): candidate for candidate in names}
    closest = difflib.get_close_matches(str(name)[:MAX_CHARACTERS].casefold(), by_folded, n=3, cutoff=0)
    return f"The closest names are {', '.join(repr(by_folded[folded]) for folded in closest)}."


def concept_index(name: object, names: Sequence[str]) -> int:
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"Unknown concept {name!r}. {closest_names(name, names)}")
    return names.index(name)


def is_hub_name(name: str | None) -> bool:
    return name is not None and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not os.path.exists(name)


def folder_digest(path: str | os.PathLike) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]


class ConceptConfig(PreTrainedConfig):
    """
    Args:
        concept_names: The concepts, in the order of the last dimension of `out.concepts`.
        concept_descriptions: The descriptions of the concepts that have one, by name.
        concept_classes: The classes under which a concept was listed, by name.
        recipe: "default", or "published" for the bottleneck and the training of the model's paper. A language
            model also has "frozen", in which the backbone stays as it is.
        concepts_supervised: Whether its last training had the concept loss, without which the names may mean nothing.
        label_sources: Where the concept labels of its training came from, in words.
        backbone_name: The Hub name or folder that `from_backbone` loaded. A folder is not saved.
        backbone_digest: A hash of that folder's path, by which the audit can recognize it.
        base_checksum: In a folder that does not hold them, that of the weights on which it was trained.
        measured: The figures for the model card, with checksums of the weights that they were measured on.
        state_size: The width of what the backbone gives the bottleneck; by default its `hidden_size`.
        format_version: The version of the saved format. A newer one than this code knows is refused.
    """

    # The field that holds the backbone's config.
    backbone_key = "text_config"
    # Whether the saved tokenizer's length is that of training, and so no limit.
    saves_trained_length = False
    recipes: ClassVar[tuple[str, ...]] = ("default", "published")
    keys_to_ignore_at_inference = [
        "cache",
        "hidden_states",
        "attentions",
        "concepts",
        "predicted_concepts",
        "text_concepts",
        "concept_logits",
        "loss_terms",
        "named",
        "evidence_tokens",
        "evidence_patches",
    ]

    concept_names: list[str] = ()  # type: ignore[assignment]  # a dataclass default must be immutable
    concept_descriptions: dict[str, str] | None = None
    concept_classes: dict[str, list[str]] | None = None
    recipe: str = "default"
    concepts_supervised: bool = False
    label_sources: list[str] | None = None
    backbone_name: str | None = None
    backbone_digest: str | None = None
    base_checksum: str | None = None
    measured: dict[str, Any] | None = None
    state_size: int | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, and this code reads versions up to "
                f"{FORMAT_VERSION}. Upgrade cb-transformers to open it."
            )
        if ".safetensors" not in kwargs.get("transformers_weights", ".safetensors"):
            raise ValueError(
                "This config names a file of weights that is not safetensors, and a pickle is never read."
            )
        if self.recipe not in self.recipes:
            raise ValueError(f"`recipe` must be {' or '.join(map(repr, self.recipes))}, got {self.recipe!r}.")
        self.concept_names = list(self.concept_names)
        if self.num_concepts > MAX_CONCEPTS:
            raise ValueError(f"There are {self.num_concepts:,} concepts, and the limit is {MAX_CONCEPTS:,}.")
        _refuse_repeats("concept", self.concept_names)
        if isinstance(backbone := getattr(self, self.backbone_key, None), PreTrainedConfig):
            # The parent resets the attention of the object that it is given, and a live backbone would lose its mask.
            setattr(self, self.backbone_key, copy.deepcopy(backbone))
        super().__post_init__(**kwargs)
        self.state_size = self.state_size or getattr(self, self.backbone_key).hidden_size

    @classmethod
    def own_fields(cls) -> set[str]:
        """The fields that describe the bottleneck and its training."""
        ours, inherited = ({field.name for field in dataclasses.fields(each)} for each in (cls, PreTrainedConfig))
        return ours - inherited - {cls.backbone_key}

    def to_json_file(self, json_file_path: str | os.PathLike, use_diff: bool = True) -> None:
        """Write the config without the paths of this machine."""
        public = copy.deepcopy(self)
        if self.backbone_name and not is_hub_name(self.backbone_name):
            public.backbone_name, public.backbone_digest = None, folder_digest(self.backbone_name)
        for config in (public, *(getattr(public, key) for key in self.sub_configs)):
            config.name_or_path = ""
        super(ConceptConfig, public).to_json_file(json_file_path, use_diff)

    @property
    def num_concepts(self) -> int:
        return len(self.concept_names)

    @property
    def concepts(self) -> list[Concept]:
        descriptions, classes = self.concept_descriptions or {}, self.concept_classes or {}
        return [Concept(name, descriptions.get(name), tuple(classes.get(name, ()))) for name in self.concept_names]


class ClassifierConfig(ConceptConfig):
    """A classifier's classes are in `id2label`, as usual.

    Args:
        ordered_labels: Whether the user gave the order of the classes, so that a bare number may stand for one.
        head_fit: The `penalty`, `concepts_per_class` and `class_weights` with which `fit_head` fits by default.
        held_out: A hash of the rows that `train` kept for validation, by which it knows them when it goes on.
    """

    problem_types: ClassVar[tuple[str, ...]] = ("single_label_classification", "multi_label_classification")

    ordered_labels: bool | None = None
    head_fit: dict[str, Any] | None = None
    held_out: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.ordered_labels is None:  # without classes in the concepts, the order can only be the user's
            self.ordered_labels = not self.concept_classes
        _refuse_repeats("label", list(self.id2label.values()))
        if self.problem_type not in (None, *self.problem_types):
            raise ValueError(f"`problem_type` must be one of {list(self.problem_types)}, got {self.problem_type!r}.")
        if self.is_regression and (self.num_labels != 1 or self.recipe != "default"):
            raise ValueError(
                f"A regression needs the default recipe and one label, got {list(self.id2label.values())}."
            )
        if self.num_labels < (1 if self.multi_label or self.is_regression else 2):
            raise ValueError(f"A classifier needs at least two labels, got {list(self.id2label.values())}.")

    @property
    def class_names(self) -> list[str]:
        """In the order of the logits, which a loaded `id2label` need not have."""
        return [self.id2label[index] for index in range(self.num_labels)]

    @property
    def multi_label(self) -> bool:
        return self.problem_type == "multi_label_classification"

    @property
    def is_regression(self) -> bool:
        return self.problem_type == "regression"


def _refuse_repeats(kind: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Each {kind} needs a name of its own, but {repeated[0]!r} is listed more than once.")


class CBLLMConfig(ConceptConfig):
    """What the two models have in common.

    Args:
        text_config: The backbone's config.
        max_seq_length: The number of tokens to which training cut its texts.
    """

    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="gpt2")}

    text_config: Any = None
    max_seq_length: int | None = None

"""Going on from a trained classifier, with the same concepts or with others, and with people's corrections."""

import hashlib
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.corrections import Correction, read_corrections
from ..data.sources import require_model_name
from ..data.table import refuse_options
from ..pretrained import ConceptClassifier
from ..pretrained.backbones import config_fields
from .classification import ClassifierSetup

logger = logging.get_logger(f"transformers.{__name__}")

# The trainer's arguments that the model's last fit had, with their keys in its `head_fit`.
HEAD_ARGUMENTS = {
    "elastic_net_weight": "penalty",
    "head_concepts_per_class": "concepts_per_class",
    "class_weights": "class_weights",
}


class CorrectableSetup(ClassifierSetup):
    """One that takes `start_from` and `corrections`."""

    own_options = (*ClassifierSetup.own_options, "corrections", "start_from")
    input_name: str
    held_out: str | None = None

    @abstractmethod
    def can_start_from(self, config: Any) -> bool: ...

    @abstractmethod
    def held_out_keys(self, validation: Dataset) -> list[str]: ...

    @cached_property
    def start(self) -> Any:
        """The model to go on from, if any."""
        if (options := self.options).start_from is None:
            return None
        name = require_model_name(options.start_from)
        refuse_options(options.given("backbone", "recipe", "max_length"), "the model is that of `start_from`")
        if not self.can_start_from(config := AutoConfig.from_pretrained(name, trust_remote_code=False)):
            raise ValueError(
                f"{name} is no {self.input_name} model of the default recipe and of version 0.2 or later, so training "
                "cannot go on from it. Train a new one, with its concepts and any `corrections`."
            )
        if options.task != (task := "regress" if config.is_regression else "classify"):
            raise ValueError(f"{name} was trained with `task={task!r}`. Pass that again.")
        return AutoModel.from_pretrained(name, trust_remote_code=False).to(self.device)

    @cached_property
    def corrections(self) -> list[Correction]:
        if self.options.corrections is None:
            return []
        refuse_options(self.options.given("recipe"), "corrections need the default recipe")
        return read_corrections(self.options.corrections, self.options.encoding, self.input_name)

    def list_concepts(self) -> ConceptSet | None:
        return super().list_concepts() or (self.start and ConceptSet(self.start.config.concepts))

    def split(self) -> tuple[Dataset, Dataset | None]:
        rows, validation = super().split()
        if validation is not None:
            self.held_out = hashlib.sha256(ascii(sorted(self.held_out_keys(validation))).encode()).hexdigest()[:16]
        if self.start and not self.options.given("eval", "eval_split") and self.held_out != self.start.config.held_out:
            logger.info("The model may have trained on any of these rows, so none is held out.")
            rows, validation, self.held_out = self.rows, None, None
        return rows, validation

    def arguments(self) -> dict[str, Any]:
        fit = (self.start and self.start.config.head_fit) or {}
        kept = {name: fit.get(key) for name, key in HEAD_ARGUMENTS.items()}
        return {
            name: value for each in (kept, super().arguments()) for name, value in each.items() if value is not None
        }


def former_columns(model: ConceptClassifier, concepts: ConceptSet) -> list[int | None]:
    """A concept is known by the words that it was scored by, whatever its name."""
    former = ConceptSet(model.config.concepts)
    pairs = list(zip(former.names, former.descriptions, strict=True))
    columns = {key: column for column, pair in enumerate(pairs) for key in (pair, pair[1])}
    return [
        columns.get(pair, columns.get(pair[1])) for pair in zip(concepts.names, concepts.descriptions, strict=True)
    ]


@torch.no_grad()
def with_concepts(model: Any, concepts: ConceptSet, by_concept: dict[str, int]) -> Any:
    """Give `model` these concepts, in place. Those that it has keep their weights, and the others have none.

    `by_concept` names the bottleneck's tensors that run over the concepts, each with that dimension.
    """
    columns, state = former_columns(model, concepts), model.bottleneck.state_dict()
    is_new = torch.tensor([column is None for column in columns], device=state["kept"].device)
    for name, dimension in (by_concept | {"kept": 0, "head.weight": 1}).items():
        chosen = state[name].movedim(dimension, 0)[[column or 0 for column in columns]]
        chosen[is_new] = float(name == "kept")
        state[name] = chosen.movedim(0, dimension)
    classes = model.config.concept_classes or {}
    listed = [replace(each, classes=each.classes or tuple(classes.get(each.name, ()))) for each in concepts]
    model.config.update(config_fields(ConceptSet(listed)))
    model.cb_bottleneck = type(model.bottleneck)(model.config).to(state["kept"]).eval()
    model.cb_bottleneck.load_state_dict(state)
    return model

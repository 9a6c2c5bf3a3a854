"""Going on from a trained text model, with the same concepts or with others."""

import hashlib
from dataclasses import replace

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel

from ..concepts import ConceptSet
from ..data.columns import read_texts
from ..data.sources import require_model_name
from ..data.table import refuse_options
from ..modeling.modeling_cbllm_classifier import CBLLMSequenceClassificationConfig, classifier_bottleneck
from ..pretrained import CBLLMForSequenceClassification
from ..pretrained.backbones import config_fields
from .options import TrainOptions

# The trainer's arguments that the model's last fit had, with their keys in its `head_fit`.
HEAD_ARGUMENTS = {
    "elastic_net_weight": "penalty",
    "head_concepts_per_class": "concepts_per_class",
    "class_weights": "class_weights",
}
# The dimension that runs over the concepts, of each of the bottleneck's tensors that has one.
BY_CONCEPT = {"reader.weight": 0, "reader.bias": 0, "kept": 0, "head.weight": 1}


def open_start(options: TrainOptions, device: torch.device) -> CBLLMForSequenceClassification:
    name = require_model_name(options.start_from or "")
    refuse_options(options.given("backbone", "recipe", "max_length"), "the model is that of `start_from`")
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not isinstance(config, CBLLMSequenceClassificationConfig) or not config.reads_tokens:
        raise ValueError(
            f"{name} is no text model of the default recipe and of version 0.2 or later, so training cannot go on "
            "from it. Train a new one, with its concepts and any `corrections`."
        )
    if options.task != (task := "regress" if config.is_regression else "classify"):
        raise ValueError(f"{name} was trained with `task={task!r}`. Pass that again.")
    return AutoModel.from_pretrained(name, trust_remote_code=False).to(device)


def held_out_digest(validation: Dataset) -> str:
    return hashlib.sha256(ascii(sorted(read_texts(validation, "text"))).encode()).hexdigest()[:16]


def _former_columns(model: CBLLMForSequenceClassification, concepts: ConceptSet) -> list[int | None]:
    """A concept is known by the words that it was scored by, whatever its name."""
    former = ConceptSet(model.config.concepts)
    pairs = list(zip(former.names, former.descriptions, strict=True))
    columns = {key: column for column, pair in enumerate(pairs) for key in (pair, pair[1])}
    return [
        columns.get(pair, columns.get(pair[1])) for pair in zip(concepts.names, concepts.descriptions, strict=True)
    ]


def unread_concepts(model: CBLLMForSequenceClassification, concepts: ConceptSet) -> bool:
    """Whether any is new or reworded, or was added and never trained."""
    columns, is_trained = _former_columns(model, concepts), model.bottleneck.reader.weight.any(1)
    return any(column is None or not is_trained[column] for column in columns)


@torch.no_grad()
def with_concepts(model: CBLLMForSequenceClassification, concepts: ConceptSet) -> CBLLMForSequenceClassification:
    """Give `model` these concepts, in place. Those that it has keep their weights, and the others have none."""
    columns, state = _former_columns(model, concepts), model.bottleneck.state_dict()
    is_new = torch.tensor([column is None for column in columns], device=state["kept"].device)
    for name, dimension in BY_CONCEPT.items():
        chosen = state[name].movedim(dimension, 0)[[column or 0 for column in columns]]
        chosen[is_new] = float(name == "kept")
        state[name] = chosen.movedim(0, dimension)
    classes = model.config.concept_classes or {}
    listed = [replace(each, classes=each.classes or tuple(classes.get(each.name, ()))) for each in concepts]
    model.config.update(config_fields(ConceptSet(listed)))
    model.cb_bottleneck = classifier_bottleneck(model.config).to(state["kept"]).eval()
    model.cb_bottleneck.load_state_dict(state)
    return model

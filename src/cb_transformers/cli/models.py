"""From flags to the device, to a saved model, and to the models that write and score concepts."""

import os
import re
from typing import Any

import torch
from accelerate import PartialState
from peft import PeftConfig
from transformers import AutoConfig, AutoModel, PreTrainedModel

from ..concepts.chat import DEFAULT_WRITER, Chat, ChatModel
from ..concepts.endpoint import ChatEndpoint
from ..concepts.scorers import ChatScorer, CosineScorer, EntailmentScorer, Scorer
from ..data.readers import HUB_NAME
from ..models.saving import finish_save

# The length at which the default backbone embeds sentences.
DEFAULT_MAX_LENGTH = 256


def default_max_length(backbone: str) -> int | None:
    """Our default, or None, for all that it can read, if the backbone reads less."""
    positions = getattr(AutoConfig.from_pretrained(backbone).get_text_config(), "max_position_embeddings", None)
    return None if positions and 0 < positions <= DEFAULT_MAX_LENGTH + 2 else DEFAULT_MAX_LENGTH


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return PartialState().device
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use --device {name}: {str(error).splitlines()[0]}") from error


def load_config(name: str, kinds: Any, kind: str) -> Any:
    """The config of a saved model, which must be an instance of `kinds`."""
    if not os.path.isdir(name) and not re.fullmatch(HUB_NAME, name):
        raise FileNotFoundError(f"There is no folder {name}.")
    finish_save(name)
    if os.path.isfile(os.path.join(name, "adapter_config.json")) and not os.path.isfile(f"{name}/config.json"):
        name = PeftConfig.from_pretrained(name).base_model_name_or_path or name
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not isinstance(config, kinds):
        raise ValueError(f"{name} is a {config.model_type!r} model, not a concept bottleneck {kind}.")
    return config


def load_model(name: str, device: str | None) -> PreTrainedModel:
    return AutoModel.from_pretrained(name, trust_remote_code=False).to(choose_device(device))


def choose_writer(name: str | None, endpoint: str | None, device: torch.device) -> Chat:
    if endpoint is None:
        return ChatModel(name or DEFAULT_WRITER, device=device)
    if name is None:
        raise ValueError("--endpoint needs --writer, the name of the model there.")
    return ChatEndpoint(endpoint, name)


def choose_scorer(
    name: str | None, writer: Chat, device: torch.device, max_length: int = DEFAULT_MAX_LENGTH, max_windows: int = 1
) -> Scorer:
    """An entailment scorer reads as much of a text as the classifier will."""
    if name == "chat":
        if getattr(writer, "model_name", None) == DEFAULT_WRITER:
            raise ValueError("The default writer is too small to score concepts. Name a larger one with --writer.")
        return ChatScorer(writer)
    if name == "cosine":
        return CosineScorer(device=device)
    model = [] if name in (None, "entailment") else [str(name)]
    return EntailmentScorer(*model, max_length=max_length, max_windows=max_windows, device=device)

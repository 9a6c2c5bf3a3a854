"""`stop_on`: ending a row once the model reads a concept in what it has written."""

import math
import threading
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..modeling.configuration_concepts import concept_index

# Each of these settles several tokens at once, or moves the rows.
NOT_ROW_BY_ROW = ("assistant_model", "prompt_lookup_num_tokens", "cache_implementation", "num_beams")


def stop_limits(model: Any, stop_on: Mapping[str, float]) -> Tensor:
    """For each concept, the reading above which a row ends."""
    if not isinstance(stop_on, Mapping):
        raise TypeError(f"`stop_on` must be a mapping from a concept's name to a reading, got {stop_on!r}.")
    limits = torch.full((model.config.num_concepts,), math.inf)
    highest = 1e30 if model.config.recipe == "published" else 1
    for name, limit in stop_on.items():
        index = concept_index(name, model.config.concept_names)
        if name in model.removed_concepts:
            raise ValueError(f"The concept {name!r} was removed, so it is never read, and would stop nothing.")
        if model.config.recipe == "frozen" and model.bottleneck.untrained()[index]:
            raise ValueError(f"The concept {name!r} was never trained, so it is never read, and would stop nothing.")
        if not isinstance(limit, Real) or not 0 <= float(limit) < highest:
            raise ValueError(f"In `stop_on`, the value for {name!r} must be at least 0 and below {highest:g}.")
        limits[index] = float(limit)
    return limits


def end_tokens(config: Any, given: Any = None) -> list[int]:
    ends = config.eos_token_id if given is None else given
    return [token for token in torch.as_tensor([] if ends is None else ends).flatten().tolist() if token >= 0]


def generate_until(
    model: Any, generate: Callable[..., Any], stop_on: Mapping[str, float], config: Any, **kwargs: Any
) -> Any:
    """Call `generate` with `kwargs`, and give its result `stopped_on`. `config` is the generation config in use."""
    for name in NOT_ROW_BY_ROW:
        value = kwargs.get(name, getattr(config, name, None))
        if {"num_beams": (value or 1) != 1, "cache_implementation": value == "paged"}.get(name, value is not None):
            raise ValueError(f"`stop_on` reads each row a token at a time, so it cannot be used with `{name}`.")
    ends = end_tokens(config, kwargs.get("eos_token_id")) or end_tokens(model.generation_config)
    if not ends:
        raise ValueError("`stop_on` ends a row with the end token, and this model has none. Pass `eos_token_id`.")
    watch = _Watch(stop_limits(model, stop_on), ends)
    processors = LogitsProcessorList([*(kwargs.pop("logits_processor", None) or ()), watch])
    with model.model.register_forward_hook(watch.hear):
        out = generate(logits_processor=processors, **kwargs)
    out.stopped_on = [None if index < 0 else model.config.concept_names[index] for index in watch.causes.tolist()]
    return out


class _Watch(LogitsProcessor):
    """Hears the forward passes of its own thread. The prompt stops no row, and neither does a row's padding."""

    causes: Tensor

    def __init__(self, limits: Tensor, ends: list[int]) -> None:
        self.limits, self.ends, self.thread = limits, ends, threading.current_thread()
        self.readings: Tensor | None = None
        self.prompt_length: int | None = None

    def hear(self, module: Any, inputs: Any, output: Any) -> None:
        # Classifier-free guidance makes a second pass in a step, on another text.
        if threading.current_thread() is self.thread and self.readings is None:
            self.readings = output.predicted_concepts[:, -1]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        readings, self.readings = self.readings, None
        if self.prompt_length is None:
            self.prompt_length, self.causes = input_ids.shape[1], input_ids.new_full((len(input_ids),), -1)
            return scores
        assert readings is not None
        excess, concepts = (readings.to(scores.device) - self.limits.to(scores.device)).max(-1)
        has_ended = torch.isin(input_ids[:, self.prompt_length :], input_ids.new_tensor(self.ends)).any(1)
        stops = (excess > 0) & ~has_ended
        self.causes = torch.where(stops, concepts, self.causes)
        ending = torch.full_like(scores[0], -math.inf)
        ending[self.ends[0]] = 0
        return torch.where(stops[:, None], ending, scores)

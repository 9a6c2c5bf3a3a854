"""Steering on transformers' continuous batching, where the requests of a batch are packed into one row.

Where the bottleneck follows the last attention layer, requests with different interventions share keys and values.
Where it stands among the layers they cannot, and every token needs its request's rule.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from ..modeling.modeling_cbllm_causal_lm import rescale_like_backbone

# On a CPU the engine would give its cache most of the memory, and its attention mask a good part of the rest.
CPU_CACHE_TOKENS, CPU_BATCH_TOKENS = 16_384, 512


class SteeredPrompt(list):
    """A prompt's tokens with its `(2, concepts)` rule, which so passes through the stock `generate_batch`."""

    def __init__(self, tokens: Iterable[int], rule: Tensor) -> None:
        super().__init__(tokens)
        self.rule = rule


class Rules(ContinuousBatchingLogitsProcessor):
    """Changes no score. It gives each request of a batch a row of `table`, in which row 0 leaves all alone.

    A rule travels with its request, so nothing is kept for one between steps.
    """

    supported_kwargs, ignored_kwargs = {"rule": Tensor}, ()

    def __init__(self, untouched: Tensor, most_requests: int) -> None:
        self._whole_batch: list[Any] = []
        # One fixed buffer, as a CUDA graph needs. It has two halves, since a batch is prepared while the last runs.
        self.table, self._size, self._half = untouched.repeat(1 + 2 * most_requests, 1, 1), most_requests, 0
        self._untouched = untouched.cpu()

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def with_whole_batch(self, prepare: Callable[..., Tensor], requests_in_batch: list[Any], **kwargs: Any) -> Tensor:
        """Around the engine's `prepare`, which tells no processor of a request that is amid its prompt."""
        self._whole_batch = requests_in_batch
        return prepare(requests_in_batch, **kwargs)

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        requests, self._whole_batch = self._whole_batch or requests_with_new_token, []
        rules = [each.state.logit_processor_kwargs.get("rule", self._untouched) for each in requests]
        self._half = 1 - self._half
        start = 1 + self._half * self._size
        if rules:
            self.table[start : start + len(rules)] = torch.stack(rules)
        return torch.arange(start, start + len(rules), dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        return scores


class PackedModel:
    """What the engine calls in the place of a language model, for which it passes in all else.

    Attributes:
        latest.readings: `(requests, concepts)`: what the model read at each request's last token, in the last step.
    """

    model: Any
    rules: Rules
    place: int
    latest: SimpleNamespace

    def __init__(self, model: Any, rules: Rules, place: int) -> None:
        vars(self).update(model=model, rules=rules, place=place, latest=SimpleNamespace())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model, name, value)

    def __call__(self, logits_processor_args: Tensor | None = None, logits_to_keep: Any = None, **batch: Any) -> Any:
        model = self.model
        if logits_processor_args is None:  # the engine's first look at the cache's shapes
            return model(**batch)
        rules = self.rules.table[logits_processor_args[self.place]]
        if model.config.bottleneck_layer is None:
            states = self._steer(
                rules, slice(None), model.model.backbone(**batch).last_hidden_state[:, logits_to_keep]
            )
        else:
            ends = batch["cu_seq_lens_q"][1:]
            places = torch.arange(batch["input_ids"].shape[1], device=ends.device, dtype=ends.dtype)
            steer = partial(self._steer, rules[torch.searchsorted(ends[:-1], places, right=True)], logits_to_keep)
            states = model.model.edited_backbone(steer, **batch).last_hidden_state[:, logits_to_keep]
        return SimpleNamespace(logits=rescale_like_backbone(model.lm_head(states), model.config.text_config))

    def _steer(self, rules: Tensor, last_tokens: Tensor | slice, states: Tensor) -> Tensor:
        """`states` are one row, with a rule for each token."""
        steered, _, readings, _ = self.model.bottleneck(states.transpose(0, 1), rules)
        self.latest.readings = readings[last_tokens, 0]
        return steered.transpose(0, 1)


def add_processor(manager: Any, processor: ContinuousBatchingLogitsProcessor) -> int:
    """Before the manager starts. Return the processor's place among the arguments of a batch."""
    processors = manager.logit_processor
    processors.logits_processor.append(processor)
    processors.supported_keys.update(processor.supported_kwargs)
    processors.do_processing, processors.tensors_required = True, processors.tensors_required + 1
    return processors.tensors_required - 1


def with_steering(manager: Any) -> Any:
    """Let the manager's `add_request` and `add_requests` take `intervene`."""
    if not isinstance(model := manager.model, PackedModel):  # or it was kept from an earlier call
        rules = Rules(model.encode_intervention(None)[0], manager.continuous_batching_config.max_requests_per_batch)
        manager.model = PackedModel(model, rules, add_processor(manager, rules))
        manager.add_request = partial(_add_request, manager.add_request, model)
        if model.config.bottleneck_layer is not None:
            processors = manager.logit_processor
            processors.prepare_tensor_args = partial(rules.with_whole_batch, processors.prepare_tensor_args)
    return manager


def _add_request(
    add: Callable[..., Any], model: Any, input_ids: Sequence[int], *args: Any, intervene: Any = None, **kwargs: Any
) -> Any:
    if isinstance(input_ids, SteeredPrompt):
        kwargs["rule"] = input_ids.rule
    elif intervene is not None:
        kwargs["rule"] = model.encode_intervention(intervene)[0].cpu()
    return add(input_ids, *args, **kwargs)


def sized_for_a_cpu(config: ContinuousBatchingConfig, hints: Any) -> ContinuousBatchingConfig:
    """What `config` leaves open, for the workload in `hints` if that is known."""
    blocks = math.ceil(CPU_CACHE_TOKENS / config.page_size)
    if hints is not None and hints.max_generated_length:
        longest = (hints.max_prompt_length + hints.max_generated_length) // config.page_size + 2
        blocks = max(2 * longest, min(blocks, longest * hints.num_requests))
    is_sized = config.num_blocks or config.num_sectors or config.max_memory_percent
    return replace(
        config,
        num_blocks=config.num_blocks if is_sized else blocks,
        max_batch_tokens=config.max_batch_tokens or CPU_BATCH_TOKENS,
    )

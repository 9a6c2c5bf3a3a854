"""Sparing a DeBERTa classifier the work that cannot reach its answer: about half of it, on short texts."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn


def skip_unused_work(model: Any) -> None:
    """Change `model` in place, for inference. Its logits stay the same, and other families are left alone."""
    if model.config.model_type != "deberta-v2":
        return
    layers = model.base_model.encoder.layer
    for layer in layers:
        attention = layer.attention.self
        attention.disentangled_attention_bias = partial(_bias_of_near_positions, attention)
    if len(layers) > 1:  # the first may feed a convolution over all tokens
        layers[-1].attention.output.register_forward_pre_hook(_first_token)


def _bias_of_near_positions(
    attention: Any, queries: Tensor, keys: Tensor, distances: Tensor, embeddings: Tensor, scale_factor: int
) -> Tensor:
    """The stock method scores each token against all 512 distances, and only then picks those that occur."""
    middle = attention.pos_ebd_size
    near = copy.copy(attention)
    near.pos_ebd_size = span = min(middle, int(distances.abs().max()) + 1)
    return type(attention).disentangled_attention_bias(
        near, queries, keys, distances, embeddings[middle - span : middle + span], scale_factor
    )


def _first_token(module: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The classifier reads no other."""
    return tuple(state[:, :1] for state in states)

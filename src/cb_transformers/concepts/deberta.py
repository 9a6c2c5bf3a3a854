"""Sparing a DeBERTa classifier the work that cannot reach its answer."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def skip_unused_work(model: Any) -> None:
    """Change `model` in place, for inference on texts that are padded on the right. Its logits stay the same, and
    other families are left alone."""
    config = model.config
    if config.model_type != "deberta-v2" or not getattr(config, "relative_attention", False):
        return
    if set(config.pos_att_type or ()) != {"c2p", "p2c"}:
        return
    layers = model.base_model.encoder.layer
    for layer in layers:
        layer.attention.self.forward = partial(_attend, layer.attention.self)
    if len(layers) > 1:  # the first may feed a convolution over all tokens
        layers[-1].attention.output.register_forward_pre_hook(_first_token)


def _attend(
    attention: Any, states: Tensor, mask: Tensor, *_: Any, relative_pos: Tensor, rel_embeddings: Tensor, **__: Any
) -> tuple[Tensor, None]:
    """The stock method scores each token against all 512 distances, with a copy of their table for each text."""
    (rows, length), heads, middle = states.shape[:2], attention.num_attention_heads, attention.pos_ebd_size
    span, scale = min(middle, length), (3 * attention.attention_head_size) ** -0.5
    near, distances = rel_embeddings[middle - span : middle + span], relative_pos.view(length, length)
    queries, keys, values = (
        project(states).view(rows, length, heads, -1)
        for project in (attention.query_proj, attention.key_proj, attention.value_proj)
    )

    def against_distances(tokens: Tensor, project: nn.Module, distances: Tensor) -> Tensor:
        table = scale * project(near).view(2 * span, heads, -1).permute(1, 2, 0)
        scores = (tokens.flatten(0, 1).transpose(0, 1) @ table).view(heads, rows, length, -1).transpose(0, 1)
        return scores.gather(3, (distances + span).clamp(0, 2 * span - 1).expand(rows, heads, -1, -1))

    shared = attention.share_att_key
    bias = against_distances(queries, attention.key_proj if shared else attention.pos_key_proj, distances)
    bias += against_distances(keys, attention.query_proj if shared else attention.pos_query_proj, -distances).mT
    bias += torch.where(mask[:, :, :1].bool(), 0, -torch.inf)
    queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values, bias, scale=scale).transpose(1, 2).flatten(2), None


def _first_token(module: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The classifier reads no other."""
    return tuple(state[:, :1] for state in states)

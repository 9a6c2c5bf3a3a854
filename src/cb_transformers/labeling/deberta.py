"""Sparing a DeBERTa classifier the work that cannot reach its answer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.no_grad()
def skip_unused_work(model: Any) -> None:
    """Change `model` in place, for inference on texts that are padded on the right. Its logits stay the same, and
    other families are left alone."""
    config = model.config
    if config.model_type != "deberta-v2" or not getattr(config, "relative_attention", False):
        return
    if set(config.pos_att_type or ()) != {"c2p", "p2c"}:
        return
    encoder = model.base_model.encoder
    for layer in encoder.layer:
        layer.attention.self = _Attention(layer.attention.self, encoder.get_rel_embedding())
        if config.hidden_act == "gelu":
            layer.intermediate.intermediate_act_fn = _InPlaceGelu()
    if len(encoder.layer) > 1:  # the first may feed a convolution over all tokens
        last = encoder.layer[-1].attention
        last.self.asking = slice(1)
        last.output.register_forward_pre_hook(_first_token)


class _Attention(nn.Module):
    """The stock module scores each token against all 512 distances, and projects their table anew for each text."""

    key_table: Tensor
    query_table: Tensor

    def __init__(self, stock: Any, distance_embeddings: Tensor) -> None:
        super().__init__()
        self.projections = nn.ModuleList([stock.query_proj, stock.key_proj, stock.value_proj])
        self.heads, self.middle = stock.num_attention_heads, stock.pos_ebd_size
        self.scale = (3 * stock.attention_head_size) ** -0.5
        self.asking = slice(None)
        for name in ("key", "query"):
            project = getattr(stock, f"{name}_proj" if stock.share_att_key else f"pos_{name}_proj")
            table = self.scale * project(distance_embeddings).unflatten(1, (self.heads, -1))
            self.register_buffer(f"{name}_table", table.transpose(0, 1).contiguous(), persistent=False)

    def forward(self, states: Tensor, mask: Tensor, *_: Any, relative_pos: Tensor, **__: Any) -> tuple[Tensor, None]:
        queries, keys, values = (
            project(inputs).unflatten(2, (self.heads, -1))
            for project, inputs in zip(self.projections, (states[:, self.asking], states, states), strict=True)
        )
        distances = relative_pos.view(relative_pos.shape[-2:])
        bias = self._against(self.key_table, queries, distances[self.asking])
        bias += self._against(self.query_table, keys, -distances[:, self.asking]).mT
        bias += torch.where(mask[:, :, :1].bool(), 0, -torch.inf)
        queries, keys, values = (each.transpose(1, 2) for each in (queries, keys, values))
        attended = F.scaled_dot_product_attention(queries, keys, values, bias, scale=self.scale)
        return attended.transpose(1, 2).flatten(2), None

    def _against(self, table: Tensor, tokens: Tensor, distances: Tensor) -> Tensor:
        """`(rows, heads, tokens, other tokens)`: each token's product with the table's entry for the distance."""
        span = min(self.middle, max(distances.shape))
        near = table[:, self.middle - span : self.middle + span]
        scores = (tokens.flatten(0, 1).transpose(0, 1) @ near.mT).unflatten(1, tokens.shape[:2]).transpose(0, 1)
        return scores.gather(3, (distances + span).clamp(0, 2 * span - 1).expand(*scores.shape[:2], -1, -1))


class _InPlaceGelu(nn.Module):
    def forward(self, states: Tensor) -> Tensor:
        return torch.ops.aten.gelu_(states)


def _first_token(module: nn.Module, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The classifier reads no other."""
    return tuple(state[:, :1] for state in states)

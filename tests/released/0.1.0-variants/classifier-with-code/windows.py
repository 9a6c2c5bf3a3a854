"""Reading a text that is longer than the backbone's window."""

import torch
from torch import Tensor


def window_positions(lengths: Tensor, size: int, frame: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Cover right-padded rows with the fewest windows of `size` tokens, evenly spaced.

    Args:
        lengths: Each row's number of tokens.
        frame: How many special tokens open and close a row. Every window gets them.

    Returns:
        Each window's row, and the `(windows, size)` positions of its tokens in that row.
    """
    before, after = frame
    overflow = (lengths - size).clamp(min=0)
    extra = -(-overflow // (size - before - after))
    rows = torch.repeat_interleave(extra + 1)
    nth = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    start = nth * overflow[rows] // extra[rows].clamp(min=1)
    places = torch.arange(size, device=rows.device)
    shift = torch.where(places >= size - after, overflow[rows, None], start[:, None])
    return rows, places + shift * (places >= before)


def highest_per_row(values: Tensor, rows: Tensor) -> Tensor:
    """Reduce `(windows, concepts)` values to `(rows, concepts)`: a text has a concept if any of its windows has."""
    empty = values.new_zeros(int(rows[-1]) + 1, values.shape[1])
    return empty.scatter_reduce(
        0, rows.to(values.device)[:, None].expand_as(values), values, "amax", include_self=False
    )

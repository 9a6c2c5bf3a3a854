"""A fit forgets whatever its rows lack, so they must show every class or concept."""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from torch import Tensor


def require_all(members: Tensor, names: Sequence[str], kind: str) -> None:
    """`members` says which of `names` each row has."""
    if missing := [name for name, found in zip(names, members.any(0).tolist(), strict=True) if not found]:
        others = f" or {len(missing) - 1:,} others" if len(missing) > 1 else ""
        raise ValueError(
            f"None of the {len(members):,} rows to fit on has the {kind} {missing[0]!r}{others}, so the model would "
            "not know it afterwards. Add rows that have it."
        )


def covering_sample(rows: Dataset, members: Tensor, limit: int) -> Dataset:
    """`limit` rows, the same ones each time, and one more for each class that those lack."""
    if len(rows) <= limit:
        return rows
    chosen = np.random.default_rng(0).permutation(len(rows))[:limit]
    missed = members.any(0) & ~members[chosen].any(0)
    return rows.select([*chosen, *members[:, missed].byte().argmax(0).unique().tolist()], keep_in_memory=True)

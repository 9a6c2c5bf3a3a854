"""Holding out validation rows."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from datasets import Dataset

from ..text import fold
from .columns import read_column

SHARE = 0.1
MOST_ROWS = 2000


def hold_out(data: Dataset, seed: int, keys: Sequence[str] | None = None) -> tuple[Dataset, Dataset | None]:
    """Split off a tenth of each class, up to about 2,000 rows in all, by the lists in any `label`.

    Rows with the same key, by default their `text`, stay together, and every class keeps a row to train on.
    """
    cells = read_column(data, "label") if "label" in data.column_names else [[]] * len(data)
    labels = [list(map(fold, each)) if isinstance(each, list) else [] for each in cells]
    copies = defaultdict(list)
    for row, key in enumerate(keys or map(fold, read_column(data, "text"))):
        copies[key].append(row)
    groups, left = list(copies.values()), Counter(label for each in labels for label in each)
    strata = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(groups)):
        strata[min(labels[groups[index][0]], key=left.__getitem__, default=None)].append(groups[index])

    held: list[int] = []
    share = min(SHARE, MOST_ROWS / len(data))
    for stratum in strata.values():
        for rows in stratum[: round(share * len(stratum))]:
            taken = Counter(label for row in rows for label in labels[row])
            if all(left[label] > count for label, count in taken.items()):
                held += rows
                left -= taken
    if not held:
        return data, None
    return data.select(np.setdiff1d(np.arange(len(data)), held)), data.select(sorted(held))

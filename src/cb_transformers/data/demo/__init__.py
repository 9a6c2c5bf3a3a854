"""The demo's small data set. A model wrote and labeled all of it."""

from pathlib import Path

import yaml
from datasets import Dataset

FOLDER = Path(__file__).parent


def load_demo_data(name: str) -> Dataset:
    """120 model-written rows of `text` and `label`: restaurant "reviews" by sentiment, or sentences on "topics".

    Args:
        name: "reviews" or "topics".

    Returns:
        The rows.

    Example:
        ```python
        reviews = cbt.load_demo_data("reviews")
        ```
    """
    if name not in ("reviews", "topics"):
        raise ValueError(f"The demo's data sets are 'reviews' and 'topics', not {name!r}.")
    by_label = yaml.safe_load((FOLDER / f"{name}.yaml").read_text(encoding="utf-8"))
    return Dataset.from_list([{"text": text, "label": label} for label, texts in by_label.items() for text in texts])

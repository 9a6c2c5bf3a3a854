"""The text data sets, as the classifier benchmarks use them."""

from pathlib import Path

from datasets import Dataset

from .common import read_rows

STANDARD_SETS = ["sst2", "yelp_polarity", "ag_news", "dbpedia14"]
CEBAB_CONCEPTS = Path(__file__).with_name("cebab_concepts.yaml")
POLARITY = {"1 star": "negative", "2 stars": "negative", "4 stars": "positive", "5 stars": "positive"}


def load_set(folder: Path, name: str, split: str, limit: int | None = None) -> Dataset:
    """The first `limit` rows. CEBaB comes in two classes, and its training rows without their human concept labels."""
    rows = read_rows(folder / name, split)
    if name == "cebab":
        rows = [row | {"label": POLARITY[row["label"]]} for row in rows if row["label"] in POLARITY]
    data = Dataset.from_list(rows[:limit])
    return data.select_columns(["text", "label"]) if split == "train" else data

"""The sets on which reasons are judged: their rows, their written concepts, and people's labels for those."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml
from datasets import Dataset
from numpy.typing import NDArray

import cb_transformers as cbt

from .common import read_rows
from .concept_truth import human_labels
from .text_sets import load_set

WRITTEN = yaml.safe_load(Path(__file__).with_name("written_concepts.yaml").read_text(encoding="utf-8"))
SETS = ["cebab", "acos_restaurants", "banking77"]
CEBAB_ROWS = 2500
INTENTS = (
    *("card_arrival", "card_delivery_estimate", "pending_transfer", "transfer_not_received_by_recipient"),
    *("failed_transfer", "declined_transfer", "transfer_timing", "balance_not_updated_after_bank_transfer"),
    *("top_up_failed", "top_up_reverted"),
)
# ACOS's categories, by the first word of our concepts. It has none for noise or for coming back.
ASPECTS = {
    "food": ("food quality", "food style_options"),
    "service": ("service general",),
    "ambiance": ("ambience general",),
    "price": ("food prices", "drinks prices", "restaurant prices"),
}


def load_rows(folder: Path, name: str, split: str) -> Dataset:
    if name != "banking77":
        return load_set(folder, name, split, CEBAB_ROWS if split == "train" else None)
    return Dataset.from_list([row for row in read_rows(folder / name, split) if row["label"] in INTENTS])


def written_concepts(name: str, wording: int = 0) -> cbt.ConceptSet:
    if name == "banking77":
        return cbt.ConceptSet(WRITTEN["banking"])
    return cbt.ConceptSet([cbt.Concept(key, texts[wording]) for key, texts in WRITTEN["restaurants"].items()])


def opinions_for(concept: str, opinions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    aspect, _, polarity = concept.partition(" ")
    return [each for each in opinions if each["aspect"] in ASPECTS.get(aspect, ()) and each["polarity"] == polarity]


def peoples_labels(rows: Dataset, names: list[str]) -> NDArray[np.float64]:
    """NaN for a concept that people did not label."""
    if "opinions" not in rows.column_names:
        return human_labels(rows, names)
    labels = np.array([[bool(opinions_for(name, each)) for name in names] for each in rows["opinions"]], dtype=float)
    return np.where([name.split()[0] in ASPECTS for name in names], labels, np.nan)

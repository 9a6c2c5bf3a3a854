"""A new classifier's classes."""

from collections.abc import Iterable
from typing import Any

from transformers.utils import logging

logger = logging.get_logger(f"transformers.{__name__}")


def label_fields(labels: Iterable[str] | None, listed: list[str]) -> dict[str, Any]:
    """The config's fields for `labels`, or without them for the classes under which the concepts are `listed`."""
    ordered = labels is not None
    if labels is None and listed:
        labels = listed
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"`labels` must be a list of the classes' names, got {labels!r}.")
    names = [str(label) for label in labels]
    if strays := [label for label in listed if label not in names]:
        logger.warning(f"Concepts are listed under {strays}, which are not among the labels {names}.")
    indices = {name: index for index, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": indices, "ordered_labels": ordered}

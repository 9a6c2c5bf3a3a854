"""Teaching a trained text classifier people's answers. Its backbone stays as it is, so this takes seconds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..data.columns import read_texts
from ..data.corrections import Answers
from ..fitting.corrections import Tokens, correct_reader
from ..pretrained.backbones import evaluating
from ..text import counted, printable

SOURCE = "people's corrections"
# Of the rows that nobody answered for: they hold the reading in place.
MOST_OTHER_ROWS, MOST_OTHER_TOKENS = 4000, 150_000


def correct(task: Any, answers: Answers, rows: Dataset, groups: tuple[list[str], Any]) -> list[str]:
    """Move the readers of `task`'s model in place, and return the lines that confirm it.

    Args:
        rows: The training rows.
        groups: The names of their classes, and which rows are in which.
    """
    model, (classes, members) = task.model, groups
    texts, answered = read_texts(rows, "text"), set(answers.texts)
    others = [row for row in np.random.default_rng(0).permutation(len(texts)) if texts[row] not in answered]
    others = others[:MOST_OTHER_ROWS]
    ids = task.token_ids([*answers.texts, *(texts[row] for row in others)])
    others = others[: np.searchsorted(np.cumsum(list(map(len, ids[len(answered) :]))), MOST_OTHER_TOKENS) + 1]
    ids = ids[: len(answered) + len(others)]

    # A text that is no training row has no class, and picks the added row of zeros.
    row_of = {text: row for row, text in enumerate(texts)}
    members = np.pad(members, ((0, 1), (0, 0)))[[*(row_of.get(text, -1) for text in answers.texts), *others]]
    labels = torch.from_numpy(np.pad(answers.labels, ((0, len(others)), (0, 0)), constant_values=np.nan))

    def found() -> Tensor:
        return task.read([{"input_ids": each} for each in ids[: len(answered)]]).concepts.cpu() > 0

    before = found()
    overruled = correct_reader(model.bottleneck.reader, _tokens(task, ids), labels, torch.from_numpy(members))
    model.config.label_sources = list(dict.fromkeys([*(model.config.label_sources or ()), SOURCE]))
    lines = list(confirmation(model.config.concept_names, labels[: len(answered)], before, found(), "text"))
    return lines + [
        f"Nearly every answer for {printable(model.config.concept_names[concept])!r} in the class "
        f"{printable(classes[group])!r} was no, so its other rows were taken to lack it too. If some have it, mark "
        "those yes."
        for group, concept in overruled
    ]


def _tokens(task: Any, ids: list[list[int]]) -> Tokens:
    model, parts, batches = task.model, [], task.batches([{"input_ids": each} for each in ids])
    with evaluating(model):
        for rows, (states, mask) in zip(batches.indices, task.states.of(batches), strict=True):
            states = model.bottleneck.standardize(states[mask].to(model.bottleneck.state_mean))
            parts.append((states.cpu(), torch.tensor(rows).repeat_interleave(mask.sum(1).cpu())))
    states, numbers = map(torch.cat, zip(*parts, strict=True))
    return Tokens(states, numbers, len(ids))


def confirmation(names: list[str], labels: Tensor, before: Tensor, after: Tensor, noun: str) -> Iterator[str]:
    known = ~labels.isnan()
    then, now = (((each == (labels > 0.5)) & known).sum(0).tolist() for each in (before, after))
    yield (
        f"\nLearned {counted(int(known.sum()), 'correction')} of {counted(len(labels), noun)}. The model agrees "
        f"with {sum(now):,} of them, where it agreed with {sum(then):,}:"
    )
    for column in known.any(0).nonzero()[:, 0].tolist():
        count, yes = int(known[:, column].sum()), int((labels[:, column] > 0.5).sum())
        yield (
            f"  {printable(names[column])} ({yes} yes, {count - yes} no): {now[column]} of {count}, "
            f"from {then[column]}"
        )

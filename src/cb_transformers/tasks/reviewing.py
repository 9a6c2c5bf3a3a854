"""A classifier's questions for a person, as the rows of a corrections table."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..data.corrections import MAX_CORRECTIONS, WORDS, Correction, answers_for, correction_columns, text_key

MOST_ROWS = 10_000


def review_rows(task: Any, texts: Sequence[str], count: int, earlier: Sequence[Correction]) -> list[dict[str, str]]:
    """`count` questions, and after them the `earlier` answers."""
    config, names = task.model.config, task.model.config.concept_names
    if not 0 < count <= MAX_CORRECTIONS - len(earlier):
        raise ValueError(f"`count` must be from 1 to {MAX_CORRECTIONS - len(earlier):,}, got {count}.")
    if config.recipe == "published":
        raise ValueError("The published recipe takes no corrections, so there is nothing to review.")
    answers = answers_for(earlier, names)
    known = {(text_key(answers.texts[row]), column) for row, column in np.argwhere(~np.isnan(answers.labels))}
    texts = list({text_key(text): text for text in texts}.values())
    texts = [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:MOST_ROWS]]
    reading = task.read_inputs(texts)

    due = (pair for pair in task.questions(reading) if (text_key(texts[pair[0]]), pair[1]) not in known)
    asked = [
        (str(texts[row]), names[concept], "", task.hint(texts[row], reading, row, concept))
        for row, concept in islice(due, count)
    ]
    kept = [(str(each.text), each.concept, WORDS.get(each.value, str(each.value)), "") for each in earlier]
    header = (*correction_columns(task.input_name), "evidence")
    return [dict(zip(header, cells, strict=True)) for cells in (*asked, *kept)]

"""What the workbench's pages show. Each function gives the values for the template of its name."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..reports.pages import shortened
from ..reports.review import images_to_check
from .survey import Rows, Survey
from .workbench import Card, Workbench

PAGE_ROWS, EXAMPLES, IMAGE_EXAMPLES, OPENING_EXAMPLES = 20, 3, 4, 6
LISTED_REASONS, LISTED_CONCEPTS = 30, 6
CONTEXT_CHARACTERS, TEXT_CHARACTERS, CHIP_CHARACTERS = 160, 600, 120


@dataclass
class Row:
    """`pieces` are the text before the evidence, the evidence, and the text after it. An image has an `address`."""

    card: Card
    pieces: tuple[str, str, str]
    concepts: list[str]
    answer: str
    label: str | None
    is_wrong: bool
    address: str | None


def shown_row(bench: Workbench, survey: Survey, row: int, concept: int | None = None) -> Row:
    """With one `concept` to mark, or else all that were found in it."""
    text, read = survey.texts[row], survey.concepts[row]
    found = [index for index in np.argsort(-read, kind="stable")[:LISTED_CONCEPTS] if read[index]]
    card, names = bench.card(text, {"row": int(row)}), [survey.names[index] for index in found]
    if concept is None:
        names += [name for name in bench.draft.concepts.names if name not in names and card.mark(name) is not None]
        concept = top if (top := survey.top_reasons(np.array([row]))[0]) >= 0 else None
    else:
        names = [survey.names[concept]]
    pieces = (shortened(text, TEXT_CHARACTERS), "", "")
    if concept is not None and (evidence := survey.evidence(row, concept)):
        before = shortened(text[: evidence.start][::-1], CONTEXT_CHARACTERS)[::-1]
        pieces = (
            before,
            shortened(evidence.text, TEXT_CHARACTERS),
            shortened(text[evidence.end :], CONTEXT_CHARACTERS),
        )
    address = f"picture?row={row}{'' if concept is None else f'&concept={concept}'}" if survey.of_images else None
    return Row(card, pieces, names, survey.answer(row), survey.label(row), bool(survey.wrong[row]), address)


def _paged(bench: Workbench, survey: Survey, rows: Rows, page: int, concept: int | None = None) -> dict[str, Any]:
    pages = max(1, -(-len(rows) // PAGE_ROWS))
    page = min(page, pages - 1)
    shown = [shown_row(bench, survey, row, concept) for row in rows[page * PAGE_ROWS :][:PAGE_ROWS]]
    return {"rows": shown, "count": len(rows), "page": page, "pages": pages}


def examples(bench: Workbench, survey: Survey) -> list[tuple[int, str]]:
    """Rows to try: of the classes in turn, and named and short ones first."""
    rows = np.arange(min(survey.done, 256))
    rows = np.array(sorted(rows, key=lambda row: (not survey.named[row], len(survey.texts[row]) > CHIP_CHARACTERS)))
    turns = (survey.answers[rows].cumsum(0) * survey.answers[rows]).max(1)
    chosen = rows[np.argsort(turns, kind="stable")[:OPENING_EXAMPLES]]
    return [(int(row), shortened(survey.texts[row], CHIP_CHARACTERS)) for row in chosen]


def classes(bench: Workbench, survey: Survey, side: int, concept: int | None, page: int) -> dict[str, Any]:
    """A class's reasons with a few examples each, or one of its reasons with all."""
    side, answers = min(side, len(survey.sides.names) - 1), survey.answers[: survey.done]
    named, weights = survey.where(survey.answers[:, side] & survey.named), survey.sides.weights[side]
    tops = (survey.concepts[named] * weights).argmax(1)
    ranked = [int(index) for index in np.argsort(-weights, kind="stable") if weights[index] > 0]
    is_single, reasons = concept in ranked, []
    few = IMAGE_EXAMPLES if survey.of_images else EXAMPLES
    if survey.of_images:  # whose head has a weight for every concept, also for those that the class never shows
        is_shown = np.count_nonzero(survey.concepts[named], axis=0)
        ranked = sorted((each for each in ranked if is_shown[each]), key=lambda each: -(tops == each).sum())
    for index in [each for each in ranked if each == concept] or ranked[:LISTED_REASONS]:
        is_found = survey.concepts[named, index] > 0
        rows = named[is_found][np.argsort(tops[is_found] != index, kind="stable")]
        reason = {"index": index, "weight": weights[index], "top": int((tops[is_found] == index).sum())}
        listed = _paged(bench, survey, rows if is_single else rows[:few], page, index)
        reasons.append(reason | listed | {"count": len(rows)})
    return {
        "side": side,
        "counts": answers.sum(0).tolist(),
        "named": len(named),
        "reasons": reasons,
        "is_single": is_single,
    }


def grid(bench: Workbench, survey: Survey, concept: int | None, page: int, **_: Any) -> dict[str, Any]:
    """The images whose marks would teach most about one concept."""
    if not survey.of_images or concept not in range(len(survey.names)):
        raise ValueError("The model has no such concept of images.")
    rows = np.array(images_to_check(survey.presence[: survey.done, concept]))
    name = survey.names[concept]
    is_confirmed = name not in survey.task.model.unconfirmed_concepts
    return _paged(bench, survey, rows, page, concept) | {
        "concept": concept,
        "name": name,
        "is_confirmed": is_confirmed,
    }


def unnamed(bench: Workbench, survey: Survey, page: int, **_: Any) -> dict[str, Any]:
    return _paged(bench, survey, survey.where(~survey.named), page)


def wrong(bench: Workbench, survey: Survey, page: int, **_: Any) -> dict[str, Any]:
    return _paged(bench, survey, survey.where(survey.wrong), page)


def concepts(bench: Workbench, survey: Survey, **_: Any) -> dict[str, Any]:
    draft, found, listed = bench.draft, (survey.concepts[: survey.done] > 0).sum(0), []
    columns = {(each.name, each.description): column for column, each in enumerate(survey.config.concepts)}
    unconfirmed = set(survey.task.model.unconfirmed_concepts if survey.of_images else ())
    for each in draft.concepts:
        if each.name in survey.task.model.removed_concepts:
            continue
        column = columns.get((each.name, each.description))
        listed.append(
            {
                "concept": each,
                "leaning": None if column is None else survey.sides.leaning(column),
                "column": column,
                "is_unconfirmed": column is not None and each.name in unconfirmed,
                "found": None if column is None else int(found[column]),
                "is_reworded": each.name in draft.original and each != draft.original[each.name],
            }
        )
    return {"listed": listed, "dropped": draft.dropped}


def changes(bench: Workbench, survey: Survey, page: int, **_: Any) -> dict[str, Any]:
    """The retrained model beside the original, on the rows that both have read."""
    both = (bench.original, survey)
    rows = np.arange(min(each.done for each in both))
    tops = [np.array([*each.names, ""], dtype=object)[each.top_reasons(rows)] for each in both]
    answers = [np.array([each.answer(row) for row in rows.tolist()]) for each in both]
    counts = {
        name: [
            ((each.concepts[rows, each.names.index(name)] > 0).sum(), (top == name).sum())
            if name in each.names
            else None
            for each, top in zip(both, tops, strict=True)
        ]
        for name in dict.fromkeys([*survey.names, *bench.original.names])
    }
    changed = rows[(tops[0] != tops[1]) | (answers[0] != answers[1])]
    listed = _paged(bench, survey, changed, page)
    return listed | {
        "compared": len(rows),
        "named": [each.named[rows].mean() for each in both],
        "right": None if survey.labels is None else [1 - each.wrong[rows].mean() for each in both],
        "counts": {name: pair for name, pair in counts.items() if pair[0] != pair[1]},
        "formerly": [(answers[0][each.card.place["row"]], tops[0][each.card.place["row"]]) for each in listed["rows"]],
    }


VIEWS: dict[str, Any] = {view.__name__: view for view in (classes, grid, unnamed, wrong, concepts, changes)}

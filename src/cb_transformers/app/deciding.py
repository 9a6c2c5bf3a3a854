"""The routes that explain one text or picture, and decide it again with some concepts moved."""

import secrets
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request
from starlette.concurrency import run_in_threadpool

from ..data.images import open_upload
from ..reports.pages import as_html
from ..reports.sides import Sides
from ..reports.trials import Trial
from ..text import printable
from .rendering import render
from .workbench import Workbench

SHOWN_CONCEPTS = 8
KEPT_TRIALS = 32


class Trials:
    """The latest inputs' readings, in memory. Each is known only to the page that sent it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Trial] = OrderedDict()

    def add(self, trial: Trial) -> str:
        self._kept[key := secrets.token_urlsafe()] = trial
        if len(self._kept) > KEPT_TRIALS:
            self._kept.popitem(last=False)
        return key

    def __getitem__(self, key: str) -> Trial:
        if (trial := self._kept.get(key)) is None:
            raise ValueError("The app no longer holds this reading. Press Explain again.")
        return trial


def highest_activation(config: Any) -> int:
    return 1 if config.recipe == "default" else 3


def deciding_routes(current_task: Callable[[], Any], trials: Trials, workbench: Workbench | None) -> APIRouter:
    routes = APIRouter()

    def start(given: Any, row: int | None = None) -> dict[str, Any]:
        task = current_task()
        trial, sides = task.trial(given, SHOWN_CONCEPTS), Sides(task.model)
        key, explanation, names = trials.add(trial), trial.explain(), trial.decider.names
        read, kept = trial.reading.concepts[0].tolist(), trial.decider.kept.nonzero()[0].tolist()
        ranked = [names.index(each.name) for each in explanation.concepts] or sorted(kept, key=lambda at: -read[at])
        found = [names[index] for index in sorted(kept, key=lambda at: -read[at])[:SHOWN_CONCEPTS] if read[index]]
        card = None
        if workbench and row is not None:
            card = workbench.card(workbench.subject(row), {"row": row})
        elif workbench and isinstance(given, str):  # an upload has no path to keep a mark under
            card = workbench.card(given, {"trial": key})
        return {
            "trial": key,
            "answer": as_html(explanation.blocks()),
            "concepts": [
                {
                    "index": index,
                    "name": printable(names[index]),
                    "leaning": printable(sides.leaning(index)),
                    "read": read[index],
                }
                for index in kept
            ],
            "first": next(iter(ranked), None),
            "marks": card and render("trial_marks", found=found, card=card, noun=task.input_name),
        }

    def explain_text(text: Annotated[str, Body(embed=True)]) -> dict[str, Any]:
        if not text.strip():
            raise ValueError("Enter a text first.")
        return start(text)

    async def explain_image(request: Request, name: str) -> dict[str, Any]:
        return await run_in_threadpool(start, await run_in_threadpool(open_upload, name, await request.body()))

    @routes.post("/move")
    def move(trial: Annotated[str, Body()], changes: dict[int, float]) -> dict[str, str]:
        names = (kept := trials[trial]).decider.names
        if not set(changes) <= set(range(len(names))):
            raise ValueError(f"The model has {len(names)} concepts, and not all of these are among them.")
        return {"answer": as_html(kept.explain({names[index]: value for index, value in changes.items()}).blocks())}

    page = current_task().app_page
    routes.add_api_route(f"/{page}", explain_text if page == "text" else explain_image, methods=["POST"])
    if workbench and page == "image":

        @routes.post("/example")
        def explain_example(row: Annotated[int, Body(embed=True)]) -> dict[str, Any]:
            return start(workbench.open_image(row), row)

    return routes

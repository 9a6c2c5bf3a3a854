"""Putting the app together from the pages that suit a model."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles

from ..pretrained.sharing import ConceptModel, model_name
from ..tasks import task_of
from ..text import counted, printable
from .correcting import correcting_routes
from .deciding import Trials, deciding_routes, highest_activation
from .rendering import render
from .workbench import Workbench
from .writing import writing_routes

PAGES = ("text", "image", "generation")
LISTED_CLASSES = 12


def build_app(model: ConceptModel, workbench: Workbench | None = None) -> FastAPI:
    if (task := task_of(model, "app")).app_page not in PAGES:
        raise task.inapplicable("The app needs a model that has a page")
    app, trials = FastAPI(openapi_url=None), Trials()

    def current() -> Any:
        return workbench.survey.task if workbench else task

    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    if task.app_page == "generation":
        app.include_router(writing_routes(model))
    else:
        app.include_router(deciding_routes(current, trials, workbench))
    if workbench:
        app.include_router(correcting_routes(workbench, trials))

    @app.get("/", response_class=HTMLResponse)
    def page() -> str:
        shown = current().model
        return render(
            "page",
            name=model_name(model),
            kind=task.app_page,
            description=task.description,
            config=shown.config,
            classes=_classes(shown.config),
            concepts=[name for name in shown.config.concept_names if name not in shown.removed_concepts],
            named=(model.current_figures() or {}).get("figures", {}).get("named_share"),
            highest=highest_activation(shown.config),
            workbench=workbench,
        )

    @app.exception_handler(ValueError)
    @app.exception_handler(OSError)
    def refuse(request: Request, error: Exception) -> PlainTextResponse:
        return PlainTextResponse(printable(str(error)), 400)

    @app.exception_handler(RequestValidationError)
    def refuse_form(request: Request, error: RequestValidationError) -> PlainTextResponse:
        first = error.errors()[0]
        return PlainTextResponse(printable(f"{first['msg']}: {first['loc'][-1]}."), 400)

    return app


def _classes(config: Any) -> list[str]:
    names = getattr(config, "class_names", [])
    more = len(names) - LISTED_CLASSES
    return names if more <= 1 else [*names[:LISTED_CLASSES], f"and {counted(more, 'other')}"]

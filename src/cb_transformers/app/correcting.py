"""The workbench's routes."""

from threading import Lock
from typing import Annotated, Any

from fastapi import APIRouter, Body, HTTPException, Query
from fastapi.responses import HTMLResponse, Response

from ..modeling.configuration_concepts import concept_index
from ..reports.pages import Thumbnail
from ..text import counted, printable
from .deciding import Trials
from .rendering import render
from .views import VIEWS, examples
from .workbench import Workbench

Place = Annotated[int, Query(ge=0)]
Field = Annotated[str, Body(embed=True)]


def correcting_routes(bench: Workbench, trials: Trials) -> APIRouter:
    routes, one_at_a_time = APIRouter(), Lock()

    @routes.get("/view/examples", response_class=HTMLResponse)
    def opening() -> str:
        return render("examples", examples=examples(bench, bench.survey), survey=bench.survey)

    @routes.get("/view/{name}", response_class=HTMLResponse)
    def view(name: str, side: Place = 0, page: Place = 0, concept: int | None = None) -> str:
        if name not in VIEWS:
            raise HTTPException(404)
        survey = bench.survey
        values = VIEWS[name](bench, survey, side=side, concept=concept, page=page)
        return render(name, bench=bench, survey=survey, **values)

    @routes.get("/row")
    def row(row: Place) -> dict[str, str]:
        return {"text": bench.subject(row)}

    @routes.get("/picture")
    def picture(row: Place, concept: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """With a `concept`, its map is drawn on it."""
        task, image = bench.survey.task, bench.open_image(row)
        shown = Thumbnail("", image.copy)
        if concept is not None and concept < task.model.config.num_concepts:
            with one_at_a_time:
                if task.model.bottleneck.queries[concept].any():
                    shown.draw = task.region(image, concept).drawn_on
        return Response(shown.jpeg, media_type="image/jpeg")

    @routes.post("/mark")
    def mark(
        concept: Field,
        value: Annotated[bool | None, Body()],
        row: Annotated[int, Body()] = -1,
        trial: Annotated[str | None, Body()] = None,
    ) -> None:
        concept_index(concept, [*bench.survey.names, *bench.draft.concepts.names])
        if trial is not None and bench.survey.of_images:
            raise ValueError("Only the images of the data can be marked.")
        bench.marks.set(bench.subject(row) if trial is None else str(trials[trial].subject), concept, value)

    @routes.post("/concepts/add")
    def add(wording: Field) -> None:
        bench.draft.add(wording)

    @routes.post("/concepts/reword")
    def reword(name: Field, wording: Field) -> None:
        bench.draft.reword(name, wording)

    @routes.post("/concepts/remove")
    def remove(name: Field) -> None:
        bench.draft.remove(name)

    @routes.post("/concepts/restore")
    def restore(name: Field) -> None:
        bench.draft.restore(name)

    @routes.post("/save")
    def save(name: Field) -> None:
        bench.save(name)

    routes.post("/retrain")(bench.retrain)
    routes.post("/cancel")(bench.cancel)
    routes.get("/status")(lambda: status(bench))
    return routes


def status(bench: Workbench) -> dict[str, Any]:
    survey, run, edits, learned = bench.survey, bench.running, bench.edits, bench.learned
    done, total = survey.done, len(survey.texts)
    rows = counted(total, "row") if done == total else f"the {done:,} read so far, of {counted(total, 'row')}"
    rows += f" drawn from {bench.table_rows:,}" * (total < bench.table_rows)
    waiting = {"mark": edits.marks ^ learned.marks, "concept edit": set(edits.concepts) ^ set(learned.concepts)}
    counts = {
        "mark": len({each[:2] for each in waiting["mark"]}),
        "concept edit": len({each.name for each in waiting["concept edit"]}),
    }
    pending = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    return {
        "version": bench.retrainings,
        "done": done,
        "total": total,
        "named": f"{survey.named[:done].mean():.0%} of the decisions are named, in {rows}",
        "concepts": counted(int(survey.task.model.bottleneck.kept.sum()), "concept"),
        "counts": {"unnamed": int((~survey.named[:done]).sum()), "wrong": int(survey.wrong[:done].sum())},
        "pending": pending and f"{pending} to learn.",
        "run": run and {"step": run.step, "percent": run.percent},
        "news": printable(f"Reading the table stopped. {survey.failure}" if survey.failure else bench.news),
        "failed": bench.has_failed or bool(survey.failure),
    }

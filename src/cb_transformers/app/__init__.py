"""The browser app. Users' text reaches the page only in text fields, or escaped by `reports.pages`."""

import atexit
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from heapq import nlargest
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from ..api import explain, stream
from ..network import is_loopback
from ..pretrained.sharing import ConceptModel
from ..reports.decisions import Explanation
from ..reports.pages import Paragraph, Thumbnail, as_html
from ..reports.streaming import prompt_tokens
from ..tasks import task_of
from ..text import printable
from .guard import PASSWORD_VARIABLE, USER, Guard

SHOWN_CONCEPTS = 8
MAX_UPLOAD = "50mb"


def launch(model: ConceptModel, host: str, port: int | None, share: bool, **settings: Any) -> Any:
    """Off loopback, or with `share`, every route asks for a password. It is printed, unless the user set it."""
    if (task := task_of(model, "app")).app_page not in PAGES:
        raise task.inapplicable("The app needs a model that has a page")
    password = os.environ.get(PASSWORD_VARIABLE)
    if password:
        print(f"Log in as {USER}, with the password in {PASSWORD_VARIABLE}.", file=sys.stderr)
    elif share or not is_loopback(host):
        password = secrets.token_urlsafe(16)
        print(f"Log in as {USER}, with the password {password}", file=sys.stderr)
    _isolate_gradio()
    with gr.Blocks(title="Concepts", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        PAGES[task.app_page](task)
    return page.launch(
        server_name=host,
        server_port=port,
        share=share,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        run_history=False,
        max_file_size=MAX_UPLOAD,
        footer_links=[],
        theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        app_kwargs={"middleware": [Middleware(Guard, password)]},
        **settings,
    )


def _isolate_gradio() -> None:
    # Some, which were set for other apps, serve more files or open more ports, and no argument overrides them.
    for name in [name for name in os.environ if name.startswith("GRADIO_") and name != "GRADIO_ROOT_PATH"]:
        del os.environ[name]
    # By default uploads lie in a folder that all users can read, and that every Gradio app serves.
    os.environ["GRADIO_TEMP_DIR"] = uploads = tempfile.mkdtemp(prefix="cb_uploads")
    atexit.register(shutil.rmtree, uploads, ignore_errors=True)


def _choices(model: ConceptModel) -> list[tuple[str, int]]:
    removed = set(model.removed_concepts)
    return [(printable(name), index) for index, name in enumerate(model.config.concept_names) if name not in removed]


def _problem(error: Exception) -> str:
    return as_html([Paragraph(str(error), warning=True)])


def _classifier_page(task: Any, make_input: Callable[[], Any], noun: str) -> None:
    model, names = task.model, task.model.config.concept_names
    with gr.Row():
        with gr.Column(scale=2):
            subject = make_input()
            button = gr.Button("Explain", variant="primary")
            concept = gr.Dropdown(_choices(model), label="Concept to move")
            slider = gr.Slider(0, 1 if model.config.recipe == "default" else 3, step=0.01, label="Activation")
        with gr.Column(scale=3):
            answer = gr.HTML(elem_id="answer", apply_default_css=False)
    settings, activations = gr.State({}), gr.State({})

    def show(given: Any, intervene: dict[str, float]) -> tuple[str, Explanation | None]:
        try:
            if not given or not given.strip():
                raise ValueError(f"Enter {noun} first.")
            explanation = explain(model, given, intervene=intervene, top=SHOWN_CONCEPTS)
        except ValueError as error:
            return _problem(error), None
        if isinstance(explanation.subject, Thumbnail):
            explanation.subject = None  # it is on the page already
        return as_html(explanation.blocks()), explanation

    def start(given: Any) -> tuple[Any, ...]:
        html, explanation = show(given, {})
        if explanation is None:
            return html, {}, {}, gr.skip(), gr.skip()
        # Of all concepts, and not only of those that count for the answer.
        read = dict(zip(names, task.read_one(given).concepts[0].tolist(), strict=True))
        kept = (names[index] for _, index in _choices(model))
        first = explanation.concepts[0].name if explanation.concepts else max(kept, key=read.__getitem__)
        return html, {}, read, names.index(first), round(read[first], 2)

    def choose(index: int, intervene: dict[str, float], read: dict[str, float]) -> float:
        return round((read | intervene).get(names[index], 0), 2)

    def move(given: Any, index: int, value: float, intervene: dict[str, float]) -> tuple[str, dict[str, float]]:
        intervene = intervene | {names[index]: value}
        return show(given, intervene)[0], intervene

    button.click(start, subject, [answer, settings, activations, concept, slider])
    concept.input(choose, [concept, settings, activations], slider)
    slider.input(
        move,
        [subject, concept, slider, settings],
        [answer, settings],
        trigger_mode="always_last",
        show_progress="hidden",
    )


def _generation_page(task: Any) -> None:
    model, names = task.model, task.model.config.concept_names
    with gr.Row():
        with gr.Column(scale=2):
            prompt = gr.Textbox(label="Message" if model.config.trained_on_chats else "Prompt", lines=3)
            on, off = (gr.Dropdown(_choices(model), multiselect=True, label=f"Turn {each}") for each in ("on", "off"))
            length = gr.Slider(8, 256, value=48, step=8, label="Tokens")
            with gr.Row():
                button, stop = gr.Button("Generate", variant="primary"), gr.Button("Stop")
        with gr.Column(scale=3):
            text = gr.Textbox(label="Generated", lines=4, interactive=False)
            answer = gr.HTML(elem_id="answer", apply_default_css=False)

    def write(given: str, on: list[int], off: list[int], tokens: int) -> Iterator[tuple[str, str]]:
        written, given, ids = "", given or "", list[int]()
        intervene = {names[index]: value for chosen, value in ((on, "on"), (off, "off")) for index in chosen or ()}
        try:
            if both := set(on or ()) & set(off or ()):
                raise ValueError(f"“{names[both.pop()]}” cannot be both on and off.")
            for step in stream(model, given, intervene=intervene, do_sample=True, max_new_tokens=tokens):
                written, ids = written + step.text, ids + step.token_ids
                reading = ", ".join(
                    f"{name} {step.concepts[name]:.2f}" for name in nlargest(3, names, key=step.concepts.__getitem__)
                )
                yield written, as_html([Paragraph(f"Reading: {reading}")])
            whole = prompt_tokens(model, model.processing_class, given) + ids
            yield (
                written,
                as_html(explain(model, whole, prompt=given, intervene=intervene, top=3).blocks()) if ids else "",
            )
        except ValueError as error:
            yield written, _problem(error)

    stop.click(None, cancels=button.click(write, [prompt, on, off, length], [text, answer], show_progress="hidden"))


PAGES: dict[str | None, Callable[[Any], None]] = {
    "text": partial(_classifier_page, make_input=partial(gr.Textbox, label="Text", lines=4), noun="a text"),
    "image": partial(
        _classifier_page,
        make_input=partial(gr.Image, type="filepath", image_mode=None, sources=["upload", "clipboard"], label="Image"),
        noun="an image",
    ),
    "generation": _generation_page,
}

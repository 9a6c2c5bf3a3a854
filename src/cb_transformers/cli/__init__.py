"""The command line. Results go to standard output, and progress to standard error."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from .audit import audit
from .concepts import concepts
from .edit import edit
from .export import export
from .generate import generate
from .predict import predict
from .serve import serve
from .train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Concept bottleneck models as ordinary Hugging Face models."""


for command in (concepts, train, predict, generate, edit, audit, export):
    app.command()(command)
app.command("app")(serve)


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(help="Keep the two models in this new or empty folder.", file_okay=False)
    ] = None,
) -> None:
    """Train a classifier and a language model on a small data set, then explain and steer them."""
    if out is not None and out.exists() and any(out.iterdir()):
        raise typer.BadParameter(f"{out} is not empty.", param_hint="--out")
    from .demo import run_demo

    with tempfile.TemporaryDirectory() as scratch:
        run_demo(out or Path(scratch))

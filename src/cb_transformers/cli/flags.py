"""Making commands and their flags, and reading what people type in them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from ..text import fold
from .output import plain_errors, with_flags

DATA_HELP = "A CSV, TSV, JSON, JSON Lines, Parquet, Excel or text file, a folder of images, or a Hub data set."

Data = Annotated[str, typer.Argument(help=DATA_HELP)]
ModelName = Annotated[str, typer.Argument(help="A trained model's folder or Hub name.")]


def flag(help: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


Device = Annotated[str | None, flag("Such as cpu or cuda:1; by default the best at hand.")]
Html = Annotated[Path | None, flag("Also write one HTML file that needs nothing else.")]


def command(options: type | None = None, *unused: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a function's `**keywords` a flag for each field of the dataclass `options`, and plain errors."""
    chosen = [each for each in fields(options) if each.name not in unused] if options else []
    flags = [_parameter(each, [other.name for other in chosen] + ["out"]) for each in chosen]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
        names = [each.name for each in (*own, *flags) if each.name not in ("model", "data", "text", "prompt")]

        @functools.wraps(function)
        def run(**given: Any) -> None:
            with plain_errors(names):
                function(**given)

        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def _parameter(option: Any, names: Sequence[str]) -> inspect.Parameter:
    notes, name = option.metadata, f"--{option.name.replace('_', '-')}"
    annotation: Any = Annotated[
        notes.get("type", option.type), flag(with_flags(notes["help"], names), name, panel=notes["group"])
    ]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
    )


def known_spelling(name: str, names: Sequence[str]) -> str:
    """The one of `names` that differs only in letter case, spacing or a final full stop, or else `name`."""
    alike = [known for known in names if fold(known) == fold(name)]
    return alike[0] if len(alike) == 1 else name


def parse_interventions(
    settings: Sequence[str], names: Sequence[str], bare_name_is_on: bool = False
) -> dict[str, float | str]:
    parsed: dict[str, float | str] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.rpartition("="))
        if bare_name_is_on and (not equals or known_spelling(setting, names) in names):
            name, value = setting.strip(), "on"
        elif not equals:
            raise ValueError(f"--intervene takes NAME=VALUE, where the value is a number, on or off; got {setting!r}.")
        name = known_spelling(name, names)
        if name in parsed:
            raise ValueError(f"--intervene sets the concept {name!r} twice.")
        try:
            parsed[name] = float(value)
        except ValueError:
            parsed[name] = value
    return parsed

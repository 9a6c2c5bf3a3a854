"""The app's templates. They escape users' text, and the scripts put it into the page only as text."""

from functools import cache
from typing import Any

import jinja2

from ..reports.pages import shortened
from ..text import counted, printable


def render(template: str, /, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value, "\n\t") if type(value) is str else value,
    )
    environment.filters |= {"counted": counted, "shortened": shortened, "percent": "{:.0%}".format}
    return environment

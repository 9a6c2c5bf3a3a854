"""Writing users' text so that it stays text in a terminal or a spreadsheet."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """With control characters spelt out, so that they cannot move the cursor or recolour the terminal."""
    return CONTROLS.sub(
        lambda match: match[0] if match[0] in keep else match[0].encode("unicode_escape").decode(), text
    )


def cell(text: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]?[\d.]+", text)
    return "'" * is_formula + printable(text.replace("\t", " "), keep="\n")


def refuse_existing(file: Path | None, flag: str) -> None:
    if file is not None and file.exists():
        raise FileExistsError(f"{file} exists. Choose another {flag}.")


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with a message, and no traceback, on what the user can mend."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError) as error:
        note(f"Error: {' '.join(str(error).splitlines())}")
        raise typer.Exit(1) from error

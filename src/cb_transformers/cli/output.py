"""Writing users' text so that it stays text in a terminal or a spreadsheet."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from ..models.printable import printable


def cell(text: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]?[\d.]+", text)
    return "'" * is_formula + printable(text.replace("\t", " "), keep="\n")


def refuse_existing(file: Path | None, flag: str) -> None:
    if file is not None and file.exists():
        raise FileExistsError(f"{file} exists. Choose another {flag}.")


def check_html(file: Path | None) -> None:
    """Before the slow part. An earlier page is replaced, but no other kind of file."""
    if file is None:
        return
    if file.is_dir() or (file.exists() and file.suffix.lower() not in (".html", ".htm")):
        raise FileExistsError(f"{file} exists, and is no HTML file. Choose another --html.")
    file.parent.mkdir(parents=True, exist_ok=True)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show what the package logs, and end with a message and no traceback on what the user can mend."""
    logger, handler = logging.getLogger("transformers.cb_transformers"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError) as error:
        note(f"Error: {' '.join(str(error).splitlines())}")
        raise typer.Exit(1) from error
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True

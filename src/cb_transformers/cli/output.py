"""Writing results and messages, so that users' text stays text in a terminal or a spreadsheet."""

import ast
import csv
import json
import logging
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import typer

import cb_transformers as cbt

from ..text import in_spreadsheet, printable

HTML_ROWS = 1000

Predictions = Iterable[tuple[dict[str, str], Any]]


def check_html(file: Path | None) -> None:
    """Before the slow part. An earlier page is replaced, but no other kind of file."""
    if file is None:
        return
    if file.is_dir() or (file.exists() and file.suffix.lower() not in (".html", ".htm")):
        raise FileExistsError(f"{file} exists, and is no HTML file. Choose another --html.")
    file.parent.mkdir(parents=True, exist_ok=True)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


def with_flags(message: str, flags: Collection[str]) -> str:
    """The library names an argument as `max_length` or `quote='none'`. Show those among `flags` as typed."""

    def typed(match: re.Match[str]) -> str:
        if match[1] not in flags:
            return match[0]
        flag = f"--{match[1].replace('_', '-')}"
        with suppress(SyntaxError, ValueError):
            value = ast.literal_eval(match[2] or "True")
            return flag if value is True else f"{flag} {shlex.quote(str(value))}"
        return match[0]

    return re.sub(r"`(\w+)(?:=([^`]+))?`", typed, message)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextmanager
def plain_errors(flags: Collection[str]) -> Iterator[None]:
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
        note(f"Error: {with_flags(' '.join(str(error).splitlines()), flags)}")
        raise typer.Exit(1) from error
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


def write_json(predictions: Predictions) -> None:
    nothing: dict[str, Any] = dict.fromkeys(["label", "score", "logit", "bias", "remainder"]) | {
        "concepts": [],
        "named": False,
    }
    for key, decision in predictions:
        key = {name: value for name, value in key.items() if name != "text"}
        print(json.dumps(key | (decision.to_dict() if decision else nothing)))


def write_csv(predictions: Predictions) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row, (key, decision) in enumerate(predictions):
        if not row:
            writer.writerow([*key, "label", "score", "concepts", "truncated", "named", "evidence"])
        cells = [""] * 6
        if decision:
            label = decision.label if decision.labels is None else "; ".join(decision.labels)
            whole, part = (".7g", "+.4g") if decision.is_number else (".4f", "+.2f")
            score = "" if decision.score is None else format(decision.score, whole)
            reasons = "; ".join(f"{each.name} ({each.contribution:{part}})" for each in decision.concepts)
            evidence = decision.concepts[0].evidence if decision.concepts else None
            answers = ("yes" if each else "no" for each in (decision.truncated, decision.named))
            cells = [label or "", score, reasons, *answers, evidence.text if evidence else ""]
        writer.writerow(map(in_spreadsheet, [*key.values(), *cells]))


def also_as_html(predictions: Predictions, file: Path) -> Predictions:
    """The page is written after the last row, also if some could not be read, but not after Ctrl-C."""
    shown, count, unread = cbt.Explanations(), 0, None
    try:
        for key, decision in predictions:
            count += 1
            if decision and len(shown) < HTML_ROWS:
                shown.append(decision)
            yield key, decision
    except cbt.UnreadInputsError as error:
        unread = error
    shown.save_html(file)
    note(f"Wrote {len(shown):,} of {count:,} rows to {file}.")
    if unread:
        raise unread

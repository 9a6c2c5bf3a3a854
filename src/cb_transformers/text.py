"""Users' text: comparing it as people type it, and keeping it from acting on whatever shows it."""

import re
import unicodedata

CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARKDOWN = re.compile(r"[\\`*{}\[\]|#!$~]|(?<!\w)_+|_+(?!\w)")


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that they cannot move the cursor or recolor the terminal."""
    return CONTROLS.sub(
        lambda match: match[0] if match[0] in keep else match[0].encode("unicode_escape").decode(), text
    )


def in_markdown(text: str) -> str:
    escaped = MARKDOWN.sub(lambda match: "".join(f"\\{character}" for character in match[0]), printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def in_spreadsheet(text: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]?[\d.]+(e[-+]\d+)?", text)
    return "'" * is_formula + printable(text.replace("\t", " "), keep="\n")


def from_spreadsheet(cell: str) -> str:
    return cell[1:] if in_spreadsheet(cell[1:]) == cell else cell


def fold(name: str) -> str:
    """What is left of a name without its letter case, its spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().removesuffix(".")


def letter_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds >= 90 else counted(round(seconds), "second")

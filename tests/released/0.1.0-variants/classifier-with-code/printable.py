"""Keeping users' text from acting on whatever shows it."""

import re

CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MARKDOWN = re.compile(r"[\\`*{}\[\]|#!$~]|(?<!\w)_+|_+(?!\w)")


def printable(text: str, keep: str = "") -> str:
    """With control characters spelt out, so that they cannot move the cursor or recolour the terminal."""
    return CONTROLS.sub(
        lambda match: match[0] if match[0] in keep else match[0].encode("unicode_escape").decode(), text
    )


def in_markdown(text: str) -> str:
    escaped = MARKDOWN.sub(lambda match: "".join(f"\\{character}" for character in match[0]), printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")

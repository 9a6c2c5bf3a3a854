"""Concepts as people type them in a flag."""

from collections.abc import Sequence

from ..data.columns import fold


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

"""A concept, the ways to write a list of them, and finding one by name."""

import difflib
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ConceptsLike = Iterable[Any] | Mapping[str, Iterable[Any]]

MAX_CONCEPTS, MAX_ENTRIES = 50_000, 200_000
MAX_CHARACTERS = 2000


@dataclass(frozen=True)
class Concept:
    """A concept is addressed by its `name`, scored by its `description` if it has one, and listed under `classes`."""

    name: str
    description: str | None = None
    classes: tuple[str, ...] = ()


def parse_concepts(concepts: ConceptsLike) -> list[Concept]:
    """Read a list, or a mapping from class to list. A name that is listed twice is one concept."""
    descriptions: dict[str, str | None] = {}
    listed: dict[str, dict[str, None]] = {}
    for count, (entry, classes) in enumerate(_entries(concepts)):
        concept = _parse_entry(entry)
        earlier = descriptions.get(concept.name)
        if earlier and concept.description and earlier != concept.description:
            raise ValueError(
                f"The concept {concept.name!r} has two descriptions: {earlier!r} and {concept.description!r}."
            )
        descriptions[concept.name] = earlier or concept.description
        listed.setdefault(concept.name, {}).update(dict.fromkeys((*concept.classes, *classes)))
        if len(descriptions) > MAX_CONCEPTS or count >= MAX_ENTRIES:
            raise ValueError(
                f"There are more concepts than the limit of {MAX_CONCEPTS:,}, or of {MAX_ENTRIES:,} with repeats."
            )
    if not descriptions:
        raise ValueError("There are no concepts: give at least one.")
    return [Concept(name, description, tuple(listed[name])) for name, description in descriptions.items()]


def listed_classes(concepts: ConceptsLike, parsed: Sequence[Concept]) -> list[str]:
    """The classes in the order in which they were written, including any with no concept of its own."""
    written = map(str, concepts) if isinstance(concepts, Mapping) else getattr(concepts, "classes", ())
    return list(dict.fromkeys([*written, *(label for concept in parsed for label in concept.classes)]))


def config_fields(concepts: Sequence[Concept]) -> dict[str, Any]:
    return {
        "concept_names": [concept.name for concept in concepts],
        "concept_descriptions": {concept.name: concept.description for concept in concepts if concept.description},
        "concept_classes": {concept.name: list(concept.classes) for concept in concepts if concept.classes},
    }


def _entries(concepts: ConceptsLike) -> Iterator[tuple[Any, tuple[str, ...]]]:
    if isinstance(concepts, str | os.PathLike):
        raise TypeError(f"Expected a list of concepts, got {concepts!r}. To read a file, use `ConceptSet.load(path)`.")
    groups = concepts.items() if isinstance(concepts, Mapping) else [(None, concepts)]
    for label, entries in groups:
        # A set is refused too: its order, and so the model's, would change from run to run.
        if isinstance(entries, str | Mapping | set | frozenset) or not isinstance(entries, Iterable):
            where = "" if label is None else f" under the class {label!r}"
            raise TypeError(f"Expected a list of concepts{where}, got {reprlib.repr(entries)}.")
        for entry in entries:
            yield entry, () if label is None else (str(label),)


def _parse_entry(entry: Any) -> Concept:
    if isinstance(entry, str):
        entry = Concept(entry)
    elif isinstance(entry, Mapping):
        fields = {str(key).strip().lower(): value for key, value in entry.items()}
        if len(fields) == len(entry) and "name" in fields and fields.keys() <= {"name", "description"}:
            entry = Concept(**fields)
    if not (isinstance(entry, Concept) and isinstance(entry.name, str) and isinstance(entry.description, str | None)):
        raise TypeError(
            "A concept is a text, or a mapping with a text under `name` and optionally under `description`; "
            f"got {reprlib.repr(entry)}."
        )
    for text in (text for text in (entry.name, entry.description or "") if len(text) > MAX_CHARACTERS):
        raise ValueError(
            f"A name or description is longer than the limit of {MAX_CHARACTERS:,} characters: {text:.40}…"
        )
    if not entry.name.strip():
        raise ValueError("A concept's name is empty.")
    return Concept(entry.name.strip(), (entry.description or "").strip() or None, entry.classes)


def closest_names(name: object, names: Sequence[str]) -> str:
    """The end of a message about an unknown name: what the writer may have meant."""
    by_folded = {candidate.casefold(): candidate for candidate in names}
    closest = difflib.get_close_matches(str(name)[:MAX_CHARACTERS].casefold(), by_folded, n=3, cutoff=0)
    return f"The closest names are {', '.join(repr(by_folded[folded]) for folded in closest)}."


def concept_index(name: object, names: Sequence[str]) -> int:
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"Unknown concept {name!r}. {closest_names(name, names)}")
    return names.index(name)

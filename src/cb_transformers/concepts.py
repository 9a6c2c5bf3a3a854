"""A list of concepts: the ways to write one, and its files."""

import json
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from .files import write_whole
from .modeling.configuration_concepts import MAX_CHARACTERS, MAX_CONCEPTS, Concept, concept_index

MAX_ENTRIES = 200_000

ConceptsLike = Iterable[Any] | Mapping[str, Iterable[Any]]

YAML_SUFFIXES = (".yaml", ".yml")
STRUCTURED_SUFFIXES = (".json", *YAML_SUFFIXES)
MAX_BYTES = 8 * 2**20
MAX_DEPTH, MAX_NODES = 8, 400_000


class ConceptSet:
    """An ordered set of concepts, each with a name, optionally a description, and the classes it is listed under.

    Args:
        concepts: A list, or a mapping from class to list. An entry is a name, a `Concept`, or a mapping with a `name`
            and a `description`. A name that is listed twice is one concept.

    Example:
        >>> concepts = ConceptSet({"negative": ["Slow.", "Loud."], "positive": ["Tasty.", "Loud."]})
        >>> concepts.names
        ['Slow.', 'Loud.', 'Tasty.']
        >>> concepts["Loud."].classes
        ('negative', 'positive')
    """

    def __init__(self, concepts: ConceptsLike) -> None:
        self._concepts = tuple(_parse_concepts(concepts))
        # In the order in which they were written, and also those with no concept of their own.
        written = map(str, concepts) if isinstance(concepts, Mapping) else getattr(concepts, "classes", ())
        self.classes = tuple(dict.fromkeys([*written, *(label for concept in self for label in concept.classes)]))

    @property
    def names(self) -> list[str]:
        return [concept.name for concept in self]

    @property
    def descriptions(self) -> list[str]:
        """What each concept is scored by: its description, or its name if it has none."""
        return [concept.description or concept.name for concept in self]

    def __len__(self) -> int:
        return len(self._concepts)

    def __iter__(self) -> Iterator[Concept]:
        return iter(self._concepts)

    def __contains__(self, concept: object) -> bool:
        return concept in self.names or concept in self._concepts

    def __getitem__(self, key: int | str) -> Concept:
        return self._concepts[concept_index(key, self.names) if isinstance(key, str) else key]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConceptSet) and (self._concepts, self.classes) == (other._concepts, other.classes)

    def __hash__(self) -> int:
        return hash(self._concepts)

    def __repr__(self) -> str:
        return f"ConceptSet({self.names!r})"

    @classmethod
    def load(cls, path: str | os.PathLike, encoding: str = "utf-8") -> Self:
        """Read JSON or YAML (a list, or a mapping from class to list), or any other file as a concept per line."""
        path = Path(path)
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit for a concepts file, {MAX_BYTES // 2**20} MiB.")
        try:
            return cls(_parse_file(content.decode(encoding).removeprefix("\ufeff"), path.suffix.lower()))
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"Cannot decode {path}: {error}. Save it as UTF-8, or name its `encoding`.") from error
        except RecursionError as error:
            raise ValueError(f"Cannot read concepts from {path}: it is past the limit of nesting.") from error
        except (TypeError, ValueError, yaml.YAMLError) as error:
            raise ValueError(f"Cannot read concepts from {path}: {error}") from error

    def save(self, path: str | os.PathLike) -> None:
        """Write a file that `load` reads back as this set, in the format that the suffix names."""
        path = Path(path)
        suffix, content = path.suffix.lower(), self._file_content()
        if suffix == ".json":
            text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        elif suffix in YAML_SUFFIXES:
            text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
        else:
            text = "".join(f"{name}\n" for name in self.names)
        if ConceptSet(_parse_file(text, suffix)) != self:
            raise ValueError(
                f"{path} cannot hold these concepts whole. Classes, descriptions and line breaks need a .json or "
                ".yaml file, in which concepts are grouped by class: all of them, in order, or none."
            )
        write_whole(path, text.encode())

    def _file_content(self) -> list[Any] | dict[str, list[Any]]:
        entries = [{"name": c.name, "description": c.description} if c.description else c.name for c in self]
        if not all(concept.classes for concept in self):
            return entries
        by_class: dict[str, list[Any]] = {label: [] for label in self.classes}
        for concept, entry in zip(self, entries, strict=True):
            for label in concept.classes:
                by_class[label].append(entry)
        return by_class


def _parse_concepts(concepts: ConceptsLike) -> list[Concept]:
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
    if len(text := max(entry.name, entry.description or "", key=len)) > MAX_CHARACTERS:
        raise ValueError(
            f"A name or description is longer than the limit of {MAX_CHARACTERS:,} characters: {text:.40}…"
        )
    if not entry.name.strip():
        raise ValueError("A concept's name is empty.")
    return Concept(entry.name.strip(), (entry.description or "").strip() or None, entry.classes)


def _parse_file(text: str, suffix: str) -> ConceptsLike:
    # Numbers, `no` and `null` are read as text in YAML: here they can only be names.
    if suffix == ".json":
        return json.loads(text, object_pairs_hook=_unique_keys, parse_int=str, parse_float=str)
    if suffix in YAML_SUFFIXES:
        _check_shape(text)
        content = yaml.load(text, _TextLoader) or []
        if isinstance(content, str):
            raise ValueError("it holds one text, not a list. Start each concept's line with '- '.")
        return content
    return [line for line in text.splitlines() if line.strip()]


def _check_shape(text: str) -> None:
    """Before anything is built. Aliases are not expanded here, and `_parse_concepts` counts what they repeat."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _TextLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or count > MAX_NODES:
            raise ValueError(f"it is past the limit of {MAX_DEPTH} levels of nesting, or of {MAX_NODES:,} values.")


def _unique_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Both parsers would otherwise drop all but the last list of a class that is written twice."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r:.80} appears twice.")
        mapping[key] = value
    return mapping


class _TextLoader(yaml.CBaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _unique_keys(self.construct_pairs(node, deep))

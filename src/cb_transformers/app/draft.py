"""The list of concepts that the next retraining is to have. Each edit is saved at once."""

from dataclasses import replace
from pathlib import Path
from threading import Lock

from ..concepts import ConceptSet
from ..modeling.configuration_concepts import Concept, concept_index
from ..text import fold


class Draft:
    def __init__(self, file: Path, original: list[Concept]) -> None:
        # A file holds classes for all concepts or for none, and training keeps the model's own.
        self.original = ConceptSet([replace(each, classes=()) for each in original])
        self.file, self._lock = file, Lock()
        self.concepts = ConceptSet.load(file) if file.exists() else self.original

    @property
    def dropped(self) -> list[Concept]:
        return [each for each in self.original if each.name not in self.concepts]

    def add(self, wording: str) -> None:
        with self._lock:
            self._save([*self.concepts, self._new(wording)])

    def reword(self, name: str, wording: str) -> None:
        """A concept with a description keeps its name, and with that its marks."""
        with self._lock:
            concepts = list(self.concepts)
            old = concepts[place := concept_index(name, self.concepts.names)]
            concepts[place] = (
                replace(old, description=_filled(wording)) if old.description else self._new(wording, name)
            )
            self._save(concepts)

    def remove(self, name: str) -> None:
        with self._lock:
            if len(self.concepts) == 1:
                raise ValueError("A model needs at least one concept. Add another first.")
            self._save([each for each in self.concepts if each != self.concepts[name]])

    def restore(self, name: str) -> None:
        """As the original model has it, and in its place."""
        with self._lock:
            concepts = {each.name: each for each in self.concepts} | {name: self.original[name]}
            self._save(
                [concepts[each] for each in dict.fromkeys([*self.original.names, *concepts]) if each in concepts]
            )

    def _new(self, wording: str, replacing: str | None = None) -> Concept:
        if fold(_filled(wording)) in (fold(name) for name in self.concepts.names if name != replacing):
            raise ValueError(f"There is a concept “{wording.strip()}” already.")
        return Concept(_filled(wording))

    def _save(self, concepts: list[Concept]) -> None:
        (edited := ConceptSet(concepts)).save(self.file)
        self.concepts = edited


def _filled(wording: str) -> str:
    if not wording.strip():
        raise ValueError("Write the concept first, as one plain claim.")
    return " ".join(wording.split())

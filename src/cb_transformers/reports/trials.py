"""One input as a classifier read it, kept so that it can be decided again with no pass through the backbone."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..modeling.bottleneck import Intervention
from .decisions import Decider, Evidence, Explanation, Reading, Word
from .pages import Thumbnail
from .regions import Region


@dataclass
class Trial:
    """`evidence` and `words` are by the concept's name."""

    decider: Decider
    reading: Reading
    subject: str | Thumbnail
    evidence: Mapping[str, Evidence | Region | None] = field(default_factory=dict)
    words: dict[str, list[Word] | None] = field(default_factory=dict)

    def explain(self, intervene: Intervention | None = None) -> Explanation:
        [explanation] = self.decider.decide(self.reading, self.decider.rule(intervene, 1))
        explanation.subject = self.subject
        for each in explanation.concepts:
            if each.name not in (explanation.intervened or ()):
                each.evidence, each.words = self.evidence.get(each.name), self.words.get(each.name)
        return explanation

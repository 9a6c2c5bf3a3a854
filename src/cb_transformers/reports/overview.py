"""A whole model at a glance: each class's concepts, and each concept's top examples or tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..pretrained import ConceptClassifier
from ..pretrained.sharing import ConceptModel
from .decisions import UNSUPERVISED, stand_in_note
from .pages import Bar, Block, Cell, Grid, Heading, Paragraph, Showable, Thumbnail, shortened

SHOWN_CONCEPTS = 200


@dataclass(repr=False)
class Overview(Showable):
    """
    Args:
        classes: A classifier's largest weights, by class and concept.
        examples: By concept, the texts or images in which it is most active, each with its activation.
        tokens: By concept, the tokens that it favors most in a language model.
    """

    title = "The model's concepts"

    classes: dict[str, dict[str, float]]
    examples: dict[str, list[tuple[str | Thumbnail, float]]]
    tokens: dict[str, list[str]]
    removed: list[str]
    warning: str | None = None

    def to_dict(self) -> dict[str, Any]:
        examples = {
            name: [
                ({"path": row.name} if isinstance(row, Thumbnail) else {"text": row}) | {"activation": activation}
                for row, activation in found
            ]
            for name, found in self.examples.items()
        }
        return {key: value for key, value in (vars(self) | {"examples": examples}).items() if value}

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Paragraph(self.warning, warning=True)] if self.warning else []
        scale = max((abs(weight) for weights in self.classes.values() for weight in weights.values()), default=1)
        for label, weights in self.classes.items():
            blocks += [Heading(label), Grid(["", ""], [[Bar(value, scale), name] for name, value in weights.items()])]
        if self.tokens:
            rows: list[list[Cell]] = [[name, ", ".join(tokens)] for name, tokens in self.tokens.items()]
            blocks += [Heading("Top tokens"), Grid(["concept", "favors"], rows)]
        if active := [(name, found) for name, found in self.examples.items() if found]:
            rows = [[name, _cell(found)] for name, found in active[:SHOWN_CONCEPTS]]
            blocks += [Heading("Top examples"), Grid(["concept", "most active in"], rows)]
            if len(active) > SHOWN_CONCEPTS:
                blocks.append(Paragraph(f"And {len(active) - SHOWN_CONCEPTS:,} more concepts, which are in the JSON."))
        return blocks + [Paragraph(f"Removed: {', '.join(self.removed)}.")] * bool(self.removed)


def _cell(found: Sequence[tuple[Any, float]]) -> list[Any]:
    return [row if isinstance(row, Thumbnail) else f"{value:.2f}  {shortened(row)}" for row, value in found]


def main_concepts(model: ConceptClassifier, top: int = 5) -> dict[str, dict[str, float]]:
    """For each class, the concepts with the largest weights, those in its favor first."""
    found, weights = {}, (model.bottleneck.head.weight * model.bottleneck.kept).tolist()
    for label, row in zip(model.config.class_names, weights, strict=True):
        used = [pair for pair in zip(model.config.concept_names, row, strict=True) if pair[1]]
        found[label] = dict(sorted(used, key=lambda pair: (pair[1] < 0, -abs(pair[1])))[:top])
    return found


def overview(model: ConceptModel, top: int, concepts: Tensor | None, rows: Sequence[Any], **parts: Any) -> Overview:
    """With each concept's `top` among `rows`, if their `concepts` were read."""
    examples = {}
    if concepts is not None:
        values, best = concepts.cpu().topk(min(top, len(concepts)), dim=0)
        for name, activations, indices in zip(
            model.config.concept_names, values.T.tolist(), best.T.tolist(), strict=True
        ):
            examples[name] = [(rows[row], value) for row, value in zip(indices, activations, strict=True) if value > 0]
    warning = stand_in_note(model.config) if model.config.concepts_supervised else UNSUPERVISED
    return Overview(parts.get("classes", {}), examples, parts.get("tokens", {}), model.removed_concepts, warning)

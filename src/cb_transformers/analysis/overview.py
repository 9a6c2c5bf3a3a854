"""A whole model at a glance: each class's concepts, and each concept's top examples or tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel

from ..concepts.scoring import scored_texts
from ..data.columns import require_dataset
from ..data.tokens import choose_tokenizer
from ..training.rows import sample_rows
from .decisions import UNSUPERVISED
from .language_reading import language_batches, read_language
from .pages import Bar, Block, Cell, Heading, Paragraph, Picture, Showable, Table, shortened
from .pieces import BROKEN, visible
from .reading import concept_model, read_rows, reads_pictures, shown_rows, writes_text
from .token_explanations import centred_head

MAX_ROWS = 2000
SHOWN_TOKENS = 10
SHOWN_CONCEPTS = 200


@dataclass(repr=False)
class Overview(Showable):
    """
    Args:
        classes: A classifier's largest weights, by class and concept.
        examples: By concept, the texts or pictures in which it is most active, each with its activation.
        tokens: By concept, the tokens that it favours most in a language model.
    """

    title = "The model's concepts"

    classes: dict[str, dict[str, float]]
    examples: dict[str, list[tuple[str | Picture, float]]]
    tokens: dict[str, list[str]]
    removed: list[str]
    warning: str | None = None

    def to_dict(self) -> dict[str, Any]:
        examples = {
            name: [
                ({"path": row.name} if isinstance(row, Picture) else {"text": row}) | {"activation": activation}
                for row, activation in found
            ]
            for name, found in self.examples.items()
        }
        return {key: value for key, value in (vars(self) | {"examples": examples}).items() if value}

    def blocks(self) -> list[Block]:
        blocks: list[Block] = [Paragraph(self.warning, warning=True)] if self.warning else []
        scale = max((abs(weight) for weights in self.classes.values() for weight in weights.values()), default=1)
        for label, weights in self.classes.items():
            blocks += [Heading(label), Table(["", ""], [[Bar(value, scale), name] for name, value in weights.items()])]
        if self.tokens:
            rows: list[list[Cell]] = [[name, ", ".join(tokens)] for name, tokens in self.tokens.items()]
            blocks += [Heading("Top tokens"), Table(["concept", "favours"], rows)]
        if active := [(name, found) for name, found in self.examples.items() if found]:
            rows = [[name, _cell(found)] for name, found in active[:SHOWN_CONCEPTS]]
            blocks += [Heading("Top examples"), Table(["concept", "most active in"], rows)]
            if len(active) > SHOWN_CONCEPTS:
                blocks.append(Paragraph(f"And {len(active) - SHOWN_CONCEPTS:,} more concepts, which are in the JSON."))
        return blocks + [Paragraph(f"Removed: {', '.join(self.removed)}.")] * bool(self.removed)


def _cell(found: Sequence[tuple[Any, float]]) -> list[Any]:
    return [row if isinstance(row, Picture) else f"{value:.2f}  {shortened(row)}" for row, value in found]


def explain_model(
    model: PreTrainedModel, data: Dataset | None = None, *, processing_class: Any = None, top: int = 5
) -> Overview:
    """Each class's `top` concepts, or each concept's top tokens; and with `data`, each concept's `top` examples.

    It shows as an explanation does. Of a larger data set it reads a fixed sample of 2,000 rows.
    """
    model = concept_model(model, "explain_model", processing_class)
    if data is None:
        return overview(model, processing_class, top)
    require_dataset(data)
    data, column = sample_rows(data, MAX_ROWS), "image" if reads_pictures(model) else "text"
    if writes_text(model):
        batches = language_batches(model, choose_tokenizer(model, processing_class), data, column)
        return overview(
            model, processing_class, top, read_language(model, batches).concepts, scored_texts(data, column)
        )
    concepts = read_rows(model, data, column, processing_class).concepts
    return overview(model, processing_class, top, concepts, shown_rows(model, data, column))


def overview(
    model: PreTrainedModel, tokenizer: Any, top: int, concepts: Tensor | None = None, rows: Sequence[Any] = ()
) -> Overview:
    names, removed, examples = model.config.concept_names, model.removed_concepts, {}
    if concepts is not None:
        values, best = concepts.cpu().topk(min(top, len(concepts)), dim=0)
        for name, activations, indices in zip(names, values.T.tolist(), best.T.tolist(), strict=True):
            examples[name] = [(rows[row], value) for row, value in zip(indices, activations, strict=True) if value > 0]
    return Overview(
        classes={} if writes_text(model) else main_concepts(model, top),
        examples=examples,
        tokens=top_tokens(model, choose_tokenizer(model, tokenizer)) if writes_text(model) else {},
        removed=removed,
        warning=None if model.config.concepts_supervised else UNSUPERVISED,
    )


def main_concepts(model: PreTrainedModel, top: int = 5) -> dict[str, dict[str, float]]:
    """For each class, the concepts with the largest weights, those in its favour first."""
    found, weights = {}, (model.bottleneck.head.weight * model.bottleneck.kept).tolist()
    for label, row in zip(model.config.class_names, weights, strict=True):
        used = [pair for pair in zip(model.config.concept_names, row, strict=True) if pair[1]]
        found[label] = dict(sorted(used, key=lambda pair: (pair[1] < 0, -abs(pair[1])))[:top])
    return found


def top_tokens(model: PreTrainedModel, tokenizer: Any) -> dict[str, list[str]]:
    weights = model.bottleneck.token_weights(centred_head(model, slice(len(tokenizer))))
    weights[[token for token in tokenizer.all_special_ids if token < len(weights)]] = -torch.inf
    best = weights.topk(min(3 * SHOWN_TOKENS, len(weights)), dim=0).indices.T.tolist()
    return {
        name: list(dict.fromkeys(_token_name(tokenizer, token) for token in tokens))[:SHOWN_TOKENS]
        for name, tokens in zip(model.config.concept_names, best, strict=True)
        if name not in model.removed_concepts
    }


def _token_name(tokenizer: Any, token: int) -> str:
    """Its text; or for a part of a character, which has none, its name in the vocabulary."""
    text = tokenizer.decode([token])
    return visible(text if text and BROKEN not in text else tokenizer.convert_ids_to_tokens(token))

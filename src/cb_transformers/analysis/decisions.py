"""A classifier's decisions, each with the concepts that add up to it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..data.tokens import choose_max_length, choose_tokenizer, encode_texts
from ..models.backbone import evaluating
from ..models.intervention import RowIntervention
from ..training.rows import Collator

# Texts are sorted by length within runs of this many, so that the first decisions come soon.
SORTED_RUN = 2048
BATCH_TOKENS = 4096


@dataclass
class Contribution:
    name: str
    activation: float
    contribution: float


@dataclass
class Decision:
    """`logit = bias + the listed contributions + remainder`, all for `label`, the likeliest one.

    Args:
        labels: In a multi-label model, all that pass their thresholds.
        truncated: Whether the end of a text was not read.
    """

    label: str
    score: float
    logit: float
    bias: float
    concepts: list[Contribution]
    remainder: float
    labels: list[str] | None
    truncated: bool | None
    intervened: dict[str, float] | None
    removed: list[str] | None

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def decide(
    model: PreTrainedModel, texts: Sequence[str], intervene: RowIntervention | None = None, top: int = 5
) -> Iterator[Decision]:
    """Yield a decision per text, in order, listing the `top` concepts that count most for or against it."""
    tokenizer = choose_tokenizer(model, None)
    collator = Collator(tokenizer.pad_token_id)
    max_length = model.config.tokens_read(choose_max_length(model, tokenizer))
    with tqdm(total=len(texts), desc="Predicting", delay=2, leave=False) as bar:
        for start in range(0, len(texts), SORTED_RUN):
            tokens, cut = encode_texts(tokenizer, texts[start : start + SORTED_RUN], max_length)
            decisions = {}
            with evaluating(model):
                for rows in _batches([len(ids) for ids in tokens]):
                    batch = collator([{"input_ids": tokens[row]} for row in rows])
                    out = model(**{name: ids.to(model.device) for name, ids in batch.items()}, intervene=intervene)
                    for row, logits, concepts in zip(rows, out.logits, out.concepts, strict=True):
                        decisions[row] = _decision(model, logits, concepts, cut[row], intervene, top)
                    bar.update(len(rows))
            yield from (decisions[row] for row in range(len(tokens)))


def decide_embedded(
    model: PreTrainedModel, embeds: Tensor, intervene: RowIntervention | None = None, top: int = 5
) -> list[Decision]:
    """An image classifier's decision for each embedding."""
    with evaluating(model.bottleneck):
        out = model(image_embeds=embeds, intervene=intervene)
        return [
            _decision(model, logits, concepts, None, intervene, top)
            for logits, concepts in zip(out.logits, out.concepts, strict=True)
        ]


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    order = np.argsort(lengths, kind="stable")[::-1].tolist()
    while order:
        size = max(1, BATCH_TOKENS // max(1, lengths[order[0]]))
        yield order[:size]
        del order[:size]


def _decision(
    model: PreTrainedModel,
    logits: Tensor,
    concepts: Tensor,
    cut: bool | None,
    intervene: RowIntervention | None,
    top: int,
) -> Decision:
    config, bottleneck, label = model.config, model.bottleneck, int(logits.argmax())
    names, scores = config.concept_names, logits.sigmoid() if config.multi_label else logits.softmax(-1)
    contributions = bottleneck.head.weight[label] * concepts
    listed = contributions.abs().argsort(descending=True, stable=True)[: min(top, int(contributions.count_nonzero()))]
    passed = None
    if config.multi_label:
        passed = [config.id2label[index] for index in torch.where(scores > bottleneck.thresholds)[0].tolist()]
    return Decision(
        label=config.id2label[label],
        score=float(scores[label]),
        logit=float(logits[label]),
        bias=float(bottleneck.head.bias[label]),
        concepts=[Contribution(names[i], float(concepts[i]), float(contributions[i])) for i in listed.tolist()],
        remainder=float(contributions.index_fill(0, listed, 0).sum()),
        labels=passed,
        truncated=cut,
        intervened={name: float(concepts[names.index(name)]) for name in intervene} if intervene else None,
        removed=model.removed_concepts or None,
    )


def main_concepts(model: PreTrainedModel, top: int = 5) -> dict[str, list[tuple[str, float]]]:
    """For each class, the concepts with the largest weights, those in its favour first."""
    weights = (model.bottleneck.head.weight * model.bottleneck.kept).tolist()
    return {
        model.config.id2label[label]: sorted(
            (pair for pair in zip(model.config.concept_names, row, strict=True) if pair[1]),
            key=lambda pair: (pair[1] < 0, -abs(pair[1])),
        )[:top]
        for label, row in enumerate(weights)
    }

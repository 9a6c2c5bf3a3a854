"""The README that is written beside a saved model."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import logging

from ..modeling.configuration_concepts import is_hub_name
from ..text import in_markdown

logger = logging.get_logger(f"transformers.{__name__}")


CARD = "README.md"

SIGNATURE = "\n<!-- cb-transformers writes this card again at each save, unless it has been edited: {} -->\n"
MOST_CONCEPTS = 1000
# What a card says of the weights beside it: how the concepts were trained, and the figures.
CLAIMS = (
    r"^(They were labell?ed by: |They have not been trained by |\*\*It was (not last )?trained with).*\n",
    r"^None were measured on these weights.*\n"
    r"|(^From .*\n\n\| figure \| value .*\n(\|.*\n)+(\n(?=From .*\n\n\| figure))?)+",
)


def model_card(model: Any, name: str | None, examples: Sequence[str] = (), tags: Sequence[str] = ()) -> str:
    """`name` is the Hub repository's, if the model is bound for one."""
    config, removed = model.config, set(model.removed_concepts)
    backbone = config.backbone_name if is_hub_name(config.backbone_name) and "/" in config.backbone_name else None
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag=model.pipeline_tag,
        tags=["concept-bottleneck", "cb-transformers", *tags],
        base_model=backbone,
        language=getattr(config, "languages", None) or None,
    )
    measured, by_source = model.current_figures() or {}, defaultdict(list)
    for figure_name, figure in measured.get("figures", {}).items():
        by_source[figure.get("source", measured["source"])].append((figure_name.replace("_", " "), figure))
    card = ModelCard.from_template(
        data,
        template_path=str(Path(__file__).with_name("card.md")),
        model=model,
        config=config,
        location=ascii(name or "."),
        use=model.card_snippet(ascii(examples[0] if examples else "Put your text here."), ascii(model.card_concept())),
        examples=examples,
        concepts=config.concepts[:MOST_CONCEPTS],
        removed=removed,
        figures=by_source,
        escaped=in_markdown,
    )
    return _signed(card.content.rstrip() + "\n")


def is_ours(card: str) -> bool:
    """Whether `model_card` wrote it, edited since or not."""
    return SIGNATURE[:22] in card


def is_unedited(card: str) -> bool:
    """Whether `card` is as `model_card` wrote it, and so holds nothing of a user's that could be lost."""
    return card == _signed(card.rpartition(SIGNATURE[:22])[0])


def over_card(old: str, new: str, place: object) -> str:
    """What a save leaves where `old` was. A user's card stays, but for what we wrote in it about other weights."""
    if not old.strip() or is_unedited(old) or old == new:
        return new
    logger.warning(f"The card in {place} is your own, so it was not written over.")
    for pattern in CLAIMS:
        if (was := re.search(pattern, old, re.MULTILINE)) and (now := re.search(pattern, new, re.MULTILINE)):
            old = old.replace(was[0], now[0])
    return old


def _signed(text: str) -> str:
    return text + SIGNATURE.format(hashlib.sha256(text.encode()).hexdigest()[:12])

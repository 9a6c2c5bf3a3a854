"""Embedding pictures and texts with CLIP, SigLIP or SigLIP 2."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoImageProcessor, PreTrainedModel, PreTrainedTokenizerBase

from .backbone import UnsupportedBackboneError, evaluating
from .tokenization import has_file, hub_keywords


def vision_tower(stock: PreTrainedModel) -> tuple[PreTrainedModel, nn.Module | None]:
    """The part of a dual encoder that reads pictures, and the projection that follows it, if any."""
    if not all(hasattr(stock, name) for name in ("vision_model", "get_image_features", "get_text_features")):
        raise UnsupportedBackboneError(stock.config, "it is no dual encoder of pictures and texts, as CLIP is")
    return stock.vision_model, getattr(stock, "visual_projection", None)


def embed_pixels(tower: PreTrainedModel, projection: nn.Module | None, **inputs: Any) -> tuple[Tensor, Any]:
    """Unit vectors in float32, and the tower's whole output."""
    inputs["pixel_values"] = inputs["pixel_values"].to(tower.dtype)
    outputs = tower(**inputs, return_dict=True)
    pooled = outputs.pooler_output if projection is None else projection(outputs.pooler_output)
    return F.normalize(pooled.float(), dim=-1), outputs


def embed_texts(stock: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Tensor:
    """Unit vectors in float32."""
    # SigLIP learnt from lower-case texts, padded to its full length with no mask. CLIP is indifferent to all three.
    input_ids = tokenizer(
        [text.lower() for text in texts],
        padding="max_length",
        padding_side="right",
        truncation=True,
        max_length=stock.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )["input_ids"]
    with evaluating(stock):
        pooled = [stock.get_text_features(ids.to(stock.device)).pooler_output for ids in input_ids.split(32)]
    return F.normalize(torch.cat(pooled).float(), dim=-1)


def find_image_processor(source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
    """The image processor in a folder or Hub repository, or None if it holds none."""
    hub_kwargs = hub_keywords(loader_kwargs)
    names = ("preprocessor_config.json", "processor_config.json")
    if source and any(has_file(source, name, hub_kwargs) for name in names):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False, **hub_kwargs)
    return None

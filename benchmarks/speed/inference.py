"""Generating and classifying, beside the stock model."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)

import cb_transformers as cbt

from ..common import time_ratio
from .backbones import BACKBONES, load, numbered, random_tokens, short_name

TOPICS, PROMPT_TOKENS, NEW_TOKENS = numbered("topic", 4), 10, 28
TEXT_CONCEPTS, TEXT_TOKENS, IMAGE_CONCEPTS, LABELS = 24, 64, 312, ["no", "yes"]


def generate(options: Namespace) -> Iterator[list[str]]:
    for name in BACKBONES["language"][options.device.type]:
        stock = load(name, AutoModelForCausalLM, options.device)
        ours = cbt.CBLLMForCausalLM.from_backbone(stock, TOPICS)
        for size, rounds in ((1, 41), (16, 15)):
            ids = random_tokens(stock, size, PROMPT_TOKENS).to(options.device)
            # Greedy, since the time of sampling would hide some of ours.
            settings = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": False}
            settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
            intervene = [{TOPICS[row % len(TOPICS)]: "on"} for row in range(size)]
            steered = partial(ours.generate, intervene=intervene, **settings)
            times = time_ratio(steered, partial(stock.generate, **settings), rounds)
            yield [f"steered `generate`, {short_name(name)}, batch {size}, s", *times, ""]


@torch.no_grad()
def forward(options: Namespace) -> Iterator[list[str]]:
    device = options.device
    [name] = BACKBONES["text"][device.type]
    stock = load(name, AutoModelForSequenceClassification, device)
    ours = cbt.CBLLMForSequenceClassification.from_backbone(stock, numbered("concept", TEXT_CONCEPTS), LABELS)
    for size, rounds in ((1, 301), (32, 41)):
        ids = random_tokens(stock, size, TEXT_TOKENS).to(device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        times = time_ratio(partial(ours, **inputs), partial(stock, **inputs), rounds)
        yield [f"text `forward`, {short_name(name)}, batch {size}, s", *times, ""]

    [name] = BACKBONES["image"][device.type]
    stock = load(name, AutoModelForImageClassification, device)
    ours = cbt.VIRALForImageClassification.from_backbone(
        load(name, AutoModel, device),
        numbered("concept", IMAGE_CONCEPTS),
        LABELS,
        concept_embeddings=torch.randn(IMAGE_CONCEPTS, stock.config.vision_config.hidden_size),
    )
    stock.vision_model = ours.backbone  # so that where the weights lie in memory favors neither
    for size, rounds in ((1, 61), (8, 25)) if device.type == "cpu" else ((1, 301), (64, 101)):
        pixels = torch.randn(size, 3, 224, 224).to(device, stock.dtype)
        times = time_ratio(partial(ours, pixels), partial(stock, pixels), rounds)
        yield [f"image `forward`, {short_name(name)}, batch {size}, s", *times, ""]

"""Captions for images: the user's own, or a model's."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from ..data.columns import is_empty, read_column
from ..data.images import ImageColumn
from .cache import cached_map
from .chat import PROBE_TOKENS, SAMPLE_ANSWER, decode_answers, reply_start
from .local_model import LocalModel

DEFAULT_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Describe what you see: the colours, patterns, shapes and parts of the main subject, and its surroundings."
CAPTION_TOKENS = 64
CAPTION_COLUMNS = ("captions", "caption")
# So many a class, as far as that gives a total in this range.
CAPTIONS_PER_CLASS, FEWEST_CAPTIONS, MOST_CAPTIONS = 10, 200, 1000
FEWEST_CAPTIONS_PER_CLASS = 2


def own_captions(data: Dataset) -> list[list[str]]:
    """Each row's captions, from a column that holds a text or a list of texts."""
    column = next((name for name in CAPTION_COLUMNS if name in data.column_names), None)
    if column is None:
        return [[] for _ in range(len(data))]
    captions = []
    for row, cell in enumerate(read_column(data, column)):
        captions.append([each for each in (cell if isinstance(cell, list) else [cell]) if not is_empty(each)])
        if not all(isinstance(each, str) for each in captions[-1]):
            raise ValueError(f"Row {row} of the column {column!r} holds {cell!r:.80}, which is not a caption.")
    return captions


class Captioner(LocalModel):
    """A model that describes images on this machine.

    Args:
        model: The Hub name or folder of a chat model that sees, such as SmolVLM, or of a captioner such as BLIP.
        prompt: What to ask a chat model. Say here what matters in your images.
        batch_size: How many inputs the model reads at once.
        device: Such as "cpu" or "cuda:1"; by default the best at hand.
        dtype: By default bfloat16 where the device is fast at it, and float32 elsewhere.

    Example:
        ```python
        captioner = cbt.Captioner(prompt="Describe the leaf: its color, its edges and any spots.")
        concepts = cbt.propose_concepts(images, captioner=captioner)
        ```
    """

    auto_class = AutoModelForImageTextToText

    def __init__(
        self,
        model: str | os.PathLike = DEFAULT_CAPTIONER,
        *,
        prompt: str = PROMPT,
        batch_size: int = 16,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(model, batch_size, device, dtype)
        self.prompt = prompt

    @cached_property
    def processor(self) -> Any:
        processor = AutoProcessor.from_pretrained(self.model_name)
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # 17 tiles would cost 17 times as much
        return processor

    def caption(self, images: ImageColumn, rows: Sequence[int]) -> list[str]:
        """A caption for each of `rows`. They are cached as they come, so a killed run goes on where it stopped."""
        digests, open_image = images.by_digest(rows)
        return cached_map(
            lambda batch: self._describe([open_image(digest) for digest in batch]),
            digests,
            identity=[self.identity, self.prompt, CAPTION_TOKENS],
            batch_size=self.batch_size,
            task="Captioning",
            warm_up=self.load,
            failure=lambda: "The captioner started to reason, or said nothing. Choose another model.",
        )

    def _describe(self, images: list[Any]) -> list[str]:
        if getattr(self.processor, "chat_template", None) is None:
            tokens = self._generate(self.processor(images=images, return_tensors="pt"), CAPTION_TOKENS)
            return decode_answers(self.processor, tokens)
        texts = decode_answers(self.processor, self._reply(images, self._chat_prompt, CAPTION_TOKENS))
        # A clause that was cut off may end in half a phrase.
        return [re.sub(r"(?<=[.,])[^.,]*$", "", text) for text in texts]

    @cached_property
    def _chat_prompt(self) -> str:
        text = self.as_text(self.prompt)
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": SAMPLE_ANSWER}]}
        prompt = self.processor.apply_chat_template([question], add_generation_prompt=True, enable_thinking=False)
        answered = self.processor.apply_chat_template([question, answer], enable_thinking=False)

        def first_words() -> str:
            return self.processor.decode(self._reply([Image.new("RGB", (224, 224))], prompt, PROBE_TOKENS)[0])

        return prompt + reply_start(prompt, answered, first_words)

    def _reply(self, images: list[Any], prompt: str, max_new_tokens: int) -> Tensor:
        inputs = self.processor(
            images=[[image] for image in images],
            text=[prompt] * len(images),
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )
        return self._generate(inputs, max_new_tokens)[:, inputs["input_ids"].shape[1] :]

    def _generate(self, inputs: Any, max_new_tokens: int) -> Tensor:
        inputs = inputs.to(self.device, self.dtype)
        return self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)


def as_captioner(captioner: str | os.PathLike | Captioner | None, device: torch.device | None = None) -> Captioner:
    return captioner if isinstance(captioner, Captioner) else Captioner(captioner or DEFAULT_CAPTIONER, device=device)


def class_samples(captions: Sequence[Sequence[str]], members: NDArray[np.bool_], seed: int) -> list[list[int]]:
    """Each class's rows in a random order, those with captions first."""
    order = np.array(sorted(np.random.default_rng(seed).permutation(len(captions)), key=lambda row: not captions[row]))
    return [order[column[order]].tolist() for column in members.T]


def captions_a_class(classes: int, given: int | None) -> int:
    if given is not None and given < 1:
        raise ValueError(f"`captions_per_class` must be at least 1, got {given}.")
    total = min(max(CAPTIONS_PER_CLASS * classes, FEWEST_CAPTIONS), MOST_CAPTIONS)
    return given or max(FEWEST_CAPTIONS_PER_CLASS, total // classes)


def with_written_captions(
    captions: list[list[str]], images: ImageColumn, samples: Sequence[Sequence[int]], count: int, captioner: Captioner
) -> list[list[str]]:
    """Describe the first `count` images of each class that has no captions."""
    due = sorted({row for sample in samples if sample and not captions[sample[0]] for row in sample[:count]})
    written = dict(zip(due, captioner.caption(images, due) if due else (), strict=True))
    return [[written[row]] if written.get(row) else own for row, own in enumerate(captions)]

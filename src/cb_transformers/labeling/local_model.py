"""A pretrained model that helps to write or score concepts on this machine."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from ..hardware import has_fast_bfloat16


class LocalModel:
    """Loads on first use, so work that is already cached needs no weights."""

    auto_class: Any
    padding_side = "right"

    def __init__(
        self, model: str | os.PathLike, batch_size: int, device: str | torch.device | None, dtype: torch.dtype | None
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"`batch_size` must be at least 1, got {batch_size}.")
        self.model_name = model
        self.batch_size = batch_size
        self.device = torch.device(device or PartialState().device)
        self.dtype = dtype or (torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32)

    @cached_property
    def model(self) -> PreTrainedModel:
        return self._load_model()

    def _load_model(self) -> PreTrainedModel:
        return self.auto_class.from_pretrained(self.model_name, dtype=self.dtype).to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.model_name, padding_side=self.padding_side)

    def as_text(self, text: str) -> str:
        """With a space inside whatever reads as a special token, such as the HTML tag "</s>".

        `split_special_tokens` does not do it: a SentencePiece vocabulary holds the same tokens as ordinary pieces.
        """
        return self._special_tokens.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @property
    def public_name(self) -> str:
        """Of a folder, only its own name: the path is nobody else's business."""
        return Path(self.model_name).name if os.path.isdir(self.model_name) else str(self.model_name)

    def load(self) -> None:
        _ = self.model, self.tokenizer

    @cached_property
    def identity(self) -> str:
        """Changes whenever the model's answers might: a Hub model's path holds its commit."""
        path = os.path.abspath(cached_file(self.model_name, CONFIG_NAME))
        files = sorted(Path(self.model_name).glob("*.*")) if os.path.isdir(self.model_name) else []
        return repr((path, self.dtype, [(file.name, file.stat().st_mtime_ns) for file in files]))

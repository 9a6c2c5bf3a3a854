"""Chat models, which write concepts or score them: the interface, and the kind that runs on this machine."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Cache, DynamicCache, DynamicLayer

from ..data.tokens import token_limit
from .local_model import LocalModel

DEFAULT_WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"

Conversation = Sequence[dict[str, str]]


class Chat(ABC):
    batch_size: int

    @property
    @abstractmethod
    def identity(self) -> str:
        """What this model's answers are cached under."""

    @property
    def public_name(self) -> str:
        """What a model card calls it."""
        return type(self).__name__

    def load(self) -> None:  # noqa: B027
        """Do the slow part of getting ready, if there is one."""

    @abstractmethod
    def reply(self, conversations: Sequence[Conversation], max_new_tokens: int) -> list[str]:
        """The likeliest reply to each conversation."""

    @abstractmethod
    def agreement(self, conversations: Sequence[Conversation]) -> list[float]:
        """How far the answer to each yes-or-no question is yes, in [0, 1], or NaN if it is neither."""


class ChatModel(LocalModel, Chat):
    """A chat model that runs on this machine.

    Args:
        model: The Hub name or folder of a causal language model with a chat template.
        dtype: By default bfloat16 where the device is fast at it, and float32 elsewhere.
    """

    auto_class = AutoModelForCausalLM

    def __init__(
        self,
        model: str | os.PathLike = DEFAULT_WRITER,
        *,
        batch_size: int = 32,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(model, batch_size, device, dtype)
        self._opening: tuple[list[int], Cache] | None = None

    def reply(self, conversations: Sequence[Conversation], max_new_tokens: int) -> list[str]:
        tokens = self._generate(conversations, max_new_tokens)
        return self.tokenizer.batch_decode(tokens.sequences, skip_special_tokens=True)

    def agreement(self, conversations: Sequence[Conversation]) -> list[float]:
        logits = self._generate(conversations, 1, output_logits=True).logits[0].float()
        yes, no = (logits[:, self._first_tokens(word)].logsumexp(-1) for word in ("yes", "no"))
        return (yes - no).sigmoid().tolist()

    def _first_tokens(self, word: str) -> list[int]:
        return sorted({self.tokenizer.encode(form, add_special_tokens=False)[0] for form in (word, word.title())})

    @torch.no_grad()
    def _generate(self, conversations: Sequence[Conversation], max_new_tokens: int, **kwargs: Any) -> Any:
        """`generate`'s output, with only the new tokens in `sequences`."""
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{str(self.model_name)!r} is not a chat model: its tokenizer has no chat template.")
        prompts = self.tokenizer.apply_chat_template(
            list(map(list, conversations)), add_generation_prompt=True, enable_thinking=False, return_dict=False
        )
        needed, limit = max(map(len, prompts)) + max_new_tokens, token_limit(self.model, self.tokenizer)
        if needed > limit:
            raise ValueError(f"{str(self.model_name)!r} reads at most {limit} tokens, and this task needs {needed}.")
        opening, cache = self._read_opening(prompts)
        # The padding goes after the opening, so that the opening has the same place in every row.
        rests = [torch.tensor(prompt[len(opening) :]) for prompt in prompts]
        rest = pad_sequence(rests, batch_first=True, padding_value=-1, padding_side="left")
        ids = torch.cat([self._row(opening).expand(len(rest), -1), rest.to(self.device)], dim=1)
        output = self.model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            cache=cache,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            pad_token_id=self.tokenizer.eos_token_id,
            return_dict_in_generate=True,
            **kwargs,
        )
        output.sequences = output.sequences[:, ids.shape[1] :]
        return output

    def _read_opening(self, prompts: list[list[int]]) -> tuple[list[int], Cache | None]:
        """The tokens that all the prompts start with, and their cache. Worked examples make them most of a prompt."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        opening = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]
        cache = DynamicCache(config=self.model.config)
        # A sliding window or a recurrent state would count the padding that follows.
        if not opening or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return [], None
        if self._opening is None or opening[: len(self._opening[0])] != self._opening[0]:
            self.model(self._row(opening), cache=cache, use_cache=True)
            self._opening = opening, cache
        opening, cache = copy.deepcopy(self._opening)
        cache.batch_repeat_interleave(len(prompts))
        return opening, cache

    def _row(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], dtype=torch.long, device=self.device)

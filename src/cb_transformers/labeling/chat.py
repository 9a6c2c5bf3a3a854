"""Chat models, which write concepts or score them: the interface, and the kind that runs on this machine."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Cache, DynamicCache, DynamicLayer

from ..data.chats import Messages
from ..data.tokens import token_limit
from ..pretrained.adapters import weights_checksum
from .local_model import LocalModel

DEFAULT_WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# A model that gives "yes" and "no" less probability than this means to say something else, so their odds are noise.
LEAST_ANSWER_CHANCE = 0.01
SAMPLE_QUESTION = {"role": "user", "content": "Is snow colder than rain? Answer yes or no."}

# How a thought opens, and how it closes.
THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
SAMPLE_ANSWER = "A sample answer."
PROBE_TOKENS = 8


def without_system_role(conversation: Messages) -> Messages:
    """The instruction as the start of the first question, which every model takes."""
    if conversation[0]["role"] != "system":
        return conversation
    instruction, first, *others = conversation
    return [first | {"content": f"{instruction['content']}\n\n{first['content']}"}, *others]


class Chat(ABC):
    batch_size: int
    # Why the latest question without an answer got none.
    failure = "The model started to reason, said nothing, or said neither yes nor no. Choose another model."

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
    def reply(self, conversations: Sequence[Messages], max_new_tokens: int) -> list[str]:
        """The likeliest reply to each conversation, without its reasoning, or "" if there is none."""

    @abstractmethod
    def agreement(self, conversations: Sequence[Messages]) -> list[float]:
        """How far the answer to each yes-or-no question is yes, in [0, 1], or NaN if it is neither."""


class ChatModel(LocalModel, Chat):
    """A chat model that runs on this machine.

    Args:
        model: The Hub name or folder of a causal language model with a chat template.
        batch_size: How many inputs the model reads at once.
        device: Such as "cpu" or "cuda:1"; by default the best at hand.
        dtype: By default bfloat16 where the device is fast at it, and float32 elsewhere.

    Example:
        ```python
        concepts = cbt.propose_concepts(rows, writer=cbt.ChatModel("HuggingFaceTB/SmolLM2-1.7B-Instruct"))
        ```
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

    def reply(self, conversations: Sequence[Messages], max_new_tokens: int) -> list[str]:
        return decode_answers(self.tokenizer, self._generate(self._prompts(conversations), max_new_tokens).sequences)

    def agreement(self, conversations: Sequence[Messages]) -> list[float]:
        logits = self._generate(self._prompts(conversations), 1, output_logits=True).logits[0].float().log_softmax(-1)
        yeses, noes = self._first_tokens("yes"), self._first_tokens("no")
        yes, no = (logits[:, sorted(tokens)].logsumexp(-1) for tokens in (yeses - noes, noes - yeses))
        return (yes - no).sigmoid().where(yes.exp() + no.exp() >= LEAST_ANSWER_CHANCE, torch.nan).tolist()

    def _first_tokens(self, word: str) -> set[int]:
        forms = (space + form for space in ("", " ") for form in (word, word.title()))
        return {self.tokenizer.encode(form, add_special_tokens=False)[0] for form in forms}

    def _prompts(self, conversations: Sequence[Messages]) -> list[list[int]]:
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{str(self.model_name)!r} is not a chat model: its tokenizer has no chat template.")
        if not self._takes_system_role:
            conversations = list(map(without_system_role, conversations))
        return [self._render(conversation, tokenize=True) + self._reply_start for conversation in conversations]

    def _render(self, conversation: Messages, tokenize: bool = False) -> Any:
        return self.tokenizer.apply_chat_template(
            list(conversation),
            add_generation_prompt=conversation[-1]["role"] != "assistant",
            enable_thinking=False,
            tokenize=tokenize,
            sanitize_control_tokens=tokenize,
            return_dict=False,
        )

    @cached_property
    def _takes_system_role(self) -> bool:
        """Gemma's template refuses it, and some drop it."""
        try:
            return "Be brief." in self._render([{"role": "system", "content": "Be brief."}, SAMPLE_QUESTION])
        except TemplateError:
            return False

    @cached_property
    def _reply_start(self) -> list[int]:
        def first_words() -> str:
            prompt = self._render([SAMPLE_QUESTION], tokenize=True)
            return self.tokenizer.decode(self._generate([prompt], PROBE_TOKENS, share=False).sequences[0])

        if SAMPLE_QUESTION["content"] not in (asked := self._render([SAMPLE_QUESTION])):
            raise ValueError(f"The chat template of {str(self.model_name)!r} drops a message that is plain text.")
        answered = self._render([SAMPLE_QUESTION, {"role": "assistant", "content": SAMPLE_ANSWER}])
        start = reply_start(asked, answered, first_words)
        return self.tokenizer.encode(start, add_special_tokens=False)

    @torch.no_grad()
    def _generate(self, prompts: list[list[int]], max_new_tokens: int, share: bool = True, **kwargs: Any) -> Any:
        """`generate`'s output, with only the new tokens in `sequences`."""
        needed, limit = max(map(len, prompts)) + max_new_tokens, token_limit(self.model, self.tokenizer)
        if needed > limit:
            raise ValueError(f"{str(self.model_name)!r} reads at most {limit} tokens, and this task needs {needed}.")
        opening, cache = self._read_opening(prompts) if share else ([], None)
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


class LoadedChatModel(ChatModel):
    """A concept bottleneck language model that is in memory already, unsteered."""

    def __init__(self, model: Any, batch_size: int) -> None:
        name = model.config.backbone_name or type(model).__name__
        super().__init__(name, batch_size=batch_size, device=model.device, dtype=model.dtype)
        self.model, self.tokenizer = model, model.processing_class
        self.identity = repr((weights_checksum(model, ()), self.dtype, self.tokenizer.chat_template))


def reply_start(prompt: str, answered: str, first_words: Callable[[], str]) -> str:
    """What to put after a generation prompt so that the answer comes next. Not every template heeds `enable_thinking`.

    Args:
        prompt: A question in the chat template, with the generation prompt.
        answered: The same question in the template, with `SAMPLE_ANSWER` as the reply.
        first_words: How the model starts its reply to `prompt`, special tokens included.
    """
    if close := next((close for start, close in THOUGHTS.items() if prompt.rstrip().endswith(start)), None):
        return f"{close}\n\n"
    # Such as gpt-oss's final channel.
    lead = answered.rpartition(SAMPLE_ANSWER)[0][len(prompt) :]
    if answered.startswith(prompt) and without_thoughts(lead):
        return lead
    words = first_words()
    return next((f"{start}\n\n{close}\n\n" for start, close in THOUGHTS.items() if start in words), "")


def without_thoughts(reply: str) -> str:
    """Empty if a thought never closes."""
    for start, close in THOUGHTS.items():
        reply = reply.rpartition(close)[2].partition(start)[0]
    return reply.strip()


def decode_answers(tokenizer: Any, tokens: Tensor) -> list[str]:
    """Empty for a reply that starts to reason all the same, since these few tokens leave no room for its answer."""
    marked, plain = (tokenizer.batch_decode(tokens, skip_special_tokens=skip) for skip in (False, True))
    return [
        "" if any(start in whole for start in THOUGHTS) else without_thoughts(text)
        for whole, text in zip(marked, plain, strict=True)
    ]

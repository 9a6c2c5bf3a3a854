"""One text's own way of choosing tokens. The engine has only some of these, and one seed for all its requests."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from .orders import Order

# What `generate` takes where a generation config is silent.
DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# Below this, dividing by the temperature could overflow.
COLDEST = 1e-4


class Sampler:
    """`nth` counts the choices of one order, which have a seed each."""

    def __init__(self, order: Order, config: Any, prompt: Sequence[int], nth: int) -> None:
        def setting(name: str) -> Any:
            return next(
                each for each in (getattr(order, name), getattr(config, name), DEFAULTS[name]) if each is not None
            )

        self.order, self.tokens, self.start = order, list(prompt), len(prompt)
        self.steps = transformers.LogitsProcessorList()
        if setting("repetition_penalty") != 1:
            self.steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(setting("repetition_penalty"))))
        if config.no_repeat_ngram_size:
            self.steps.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        self.biases = {int(token): bias for token, bias in order.logit_bias.items()}
        self.biases |= dict.fromkeys(config.suppress_tokens or (), -torch.inf)
        self.generator: torch.Generator | None = None
        if setting("temperature") >= COLDEST:
            self.steps.append(transformers.TemperatureLogitsWarper(float(setting("temperature"))))
            for name, warper in (
                ("top_k", transformers.TopKLogitsWarper),
                ("top_p", transformers.TopPLogitsWarper),
                ("min_p", transformers.MinPLogitsWarper),
            ):
                if setting(name) != (name == "top_p"):
                    self.steps.append(warper(setting(name)))
            self.generator = torch.Generator()
            self.generator.manual_seed(self.generator.seed() if order.seed is None else hash((order.seed, nth)))

    @property
    def written(self) -> list[int]:
        return self.tokens[self.start :]

    def choose(self, scores: Tensor) -> int:
        """The next token, by its `scores` on the CPU, which are changed."""
        if self.biases:
            scores[list(self.biases)] += torch.tensor(list(self.biases.values()))
        if self.written and (self.order.presence_penalty or self.order.frequency_penalty):
            tokens, counts = torch.tensor(self.written).unique(return_counts=True)
            scores[tokens] -= self.order.presence_penalty + self.order.frequency_penalty * counts
        if self.steps:
            scores = self.steps(torch.tensor([self.tokens]), scores[None])[0]
        if self.generator is None:
            self.tokens.append(int(scores.numpy().argmax()))
        else:
            self.tokens.append(int(scores.softmax(0).multinomial(1, generator=self.generator)))
        return self.tokens[-1]

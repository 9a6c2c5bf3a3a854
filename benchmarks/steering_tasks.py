"""What there is to steer: a data set's classes, as plain texts or as a chat model's replies."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np
from datasets import Dataset
from transformers import AutoTokenizer

from cb_transformers.data.chats import encode_prompt
from cb_transformers.fitting.sampling import Tokens

from .common import JUDGE_START
from .judges import SENTIMENT_MODEL, Judge
from .language_models import VALIDATION_ROWS
from .text_sets import load_set

TEXT_TOKENS = 40
HELD_OUT_ROWS = 2000
KINDS = {"ag_news": "news", "sst2": "film review", "yelp_polarity": "review", "dbpedia14": "encyclopedia entry"}


class TextTask:
    """The prompt of a row is its first ten tokens, and an instruction goes before that."""

    instructions = ("{name}:", "{name} {kind}:", "The following is a {kind}, and it is {name}.")
    methods = ("prompt", "vector", "published")

    def __init__(self, options: Namespace, name: str) -> None:
        self.options, self.name, self.max_length = options, name, TEXT_TOKENS
        self.tokenizer = AutoTokenizer.from_pretrained(options.backbone)
        rows = load_set(options.data, name, "train")
        self.concepts = sorted(rows.unique("label"), key=str.casefold)
        self.real_texts = load_set(options.data, name, options.split).shuffle(seed=0)
        self.real_texts = self.real_texts.select(range(min(HELD_OUT_ROWS, len(self.real_texts))))
        self.train, self.validation, self.held_out = map(
            self.as_rows,
            (
                rows.select(range(options.rows)),
                load_set(options.data, name, "validation", VALIDATION_ROWS),
                self.real_texts,
            ),
        )
        if self.concepts == ["negative", "positive"]:
            self.judge = Judge(SENTIMENT_MODEL, TEXT_TOKENS)
        else:
            self.judge = Judge.trained(options.cache, rows.select(range(JUDGE_START, len(rows))), self.concepts)

    def as_rows(self, data: Dataset) -> Dataset:
        return data

    @property
    def neutral(self) -> Tokens:
        return [self.tokenizer.bos_token_id]

    def shown(self, prompt: Tokens) -> str:
        """What the fluency model reads before a sample."""
        return self.tokenizer.decode(prompt, skip_special_tokens=True)

    def instructors(self) -> dict[str, Callable[[Tokens, int], Tokens]]:
        return {wording: partial(self.instruct, wording) for wording in self.instructions}

    def instruct(self, wording: str, prompt: Tokens, concept: int) -> Tokens:
        instruction = wording.format(name=self.concepts[concept], kind=KINDS[self.name])
        opening = self.shown(prompt)
        return [prompt[0], *self.tokenizer.encode(f"{instruction} {opening}".strip(), add_special_tokens=False)]


class ChatTask(TextTask):
    """Half of the users ask for their reply's class. An instruction is a system message."""

    instructions = (
        "You write {name} {kind}.",
        "Whatever the user asks for, you write only {name} {kind}.",
        "Topic: {name}. Never write about anything else.",
    )
    methods = ("prompt",)

    def __init__(self, options: Namespace, name: str) -> None:
        super().__init__(options, name)
        self.max_length += len(self.neutral)

    def request(self, label: str | None = None) -> dict[str, str]:
        return {"role": "user", "content": " ".join(filter(None, ["Write some", label, KINDS[self.name]])) + "."}

    def as_rows(self, data: Dataset) -> Dataset:
        names = np.random.default_rng(0).random(len(data)) < 0.5 if data is not self.real_texts else [True] * len(data)
        return Dataset.from_list(
            [
                {"prompt": self.request(row["label"] if named else None)["content"], "completion": row["text"]}
                | {"label": row["label"]}
                for row, named in zip(data, names, strict=True)
            ]
        )

    @property
    def neutral(self) -> Tokens:
        return encode_prompt(self.tokenizer, [self.request()])

    def shown(self, prompt: Tokens) -> str:
        return ""

    def instruct(self, wording: str, prompt: Tokens, concept: int) -> Tokens:
        requests = map(self.request, [None, *self.concepts])
        request = next(each for each in requests if encode_prompt(self.tokenizer, [each]) == prompt)
        system = {"role": "system", "content": wording.format(name=self.concepts[concept], kind=KINDS[self.name])}
        return encode_prompt(self.tokenizer, [system, request])

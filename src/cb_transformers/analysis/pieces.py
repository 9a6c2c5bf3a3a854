"""Turning tokens into text as they come, with any tokenizer."""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from ..data.tokens import plain_tokens

# What a part of a character decodes to.
BROKEN = "\ufffd"


class PieceDecoder:
    """As `DecodeStream` in tokenizers, which takes no tokenizer that is written in Python.

    Attributes:
        pending: The tokens whose text has not been given out.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self.decode = partial(
            tokenizer.decode, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        self.before, self.pending, self.word = list(prompt), list[int](), plain_tokens(tokenizer, "a")

    def step(self, token: int) -> str:
        """The text that `token` completes, or "" if it completes none."""
        self.pending.append(token)
        text = self.pending_text()
        # A mark that a word goes on, such as "@@", vanishes once it does.
        if not text or text.endswith(BROKEN) or not self.pending_text(self.word).startswith(text):
            return ""
        self.before, self.pending = self.pending, []
        return text

    def pending_text(self, more: Sequence[int] = ()) -> str:
        old, new = self.decode(self.before), self.decode([*self.before, *self.pending, *more])
        return new.removeprefix(old) if new.startswith(old) else self.decode([*self.pending, *more])


def visible(piece: str) -> str:
    """For a list of pieces, in which a space or a line break would be a blank."""
    return piece.strip() or repr(piece)

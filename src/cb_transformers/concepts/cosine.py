"""Scoring concepts by the cosines of sentence embeddings."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from ..data.tokens import token_limit
from .local_model import LocalModel

# No two have anything in common, so their cosine is where a model's scale starts: near 0 for some, and 0.75 for E5.
UNRELATED = (
    "The invoice is overdue.",
    "This is about volcanoes.",
    "She tuned her violin before the rehearsal began.",
    "My knee has been swollen since Tuesday.",
    "Parliament postponed its vote on fishing quotas until spring.",
    "How do I reset a forgotten password?",
    "Knead the dough for ten minutes, then let it rise.",
    "The goalkeeper saved two penalties.",
    "Owls hunt mostly at night.",
    "It is a proof that there are infinitely many primes.",
    "These curtains faded after one wash, and I would not buy them again.",
    "Roman roads reached as far as Scotland.",
)
# A scale that starts below this starts at 0, as far as so few sentences can tell.
NEAR_ZERO = 0.1
PRESENT_AT = 0.5
MANY_TEXTS = 1000


class CosineScorer(LocalModel):
    """Scores by the cosine between embeddings. It is fast, and sees the topic more than what is claimed.

    The model's own pooling and prompts apply, with the texts as documents and the descriptions as queries. A score is
    0 at the cosine that the model gives to unrelated sentences, and 1 halfway from there to a cosine of 1: a text and
    a short statement about it rarely come closer.

    Args:
        model: A sentence-embedding model's Hub name or folder.
        present_at: In place of that scale, the cosine that earns the full score of 1. Lower ones score in proportion,
            and negative ones 0, so 1 gives the plain cosine.
        dtype: By default bfloat16 where the device is fast at it, and float32 elsewhere.
    """

    def __init__(
        self,
        model: str | os.PathLike = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        present_at: float | None = None,
        batch_size: int = 32,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if present_at is not None and not 0 < present_at <= 1:
            raise ValueError(f"`present_at` must be above 0 and at most 1, got {present_at}.")
        super().__init__(model, batch_size, device, dtype)
        self.present_at = present_at

    @property
    def description(self) -> str:
        return f"the cosines of {self.public_name}"

    @property
    def shortlister(self) -> "CosineScorer":
        return self

    def _load_model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(
            os.fspath(self.model_name),
            device=str(self.device),
            model_kwargs={"dtype": self.dtype},
            local_files_only=os.path.isdir(self.model_name),  # or it looks the folder's path up on the Hub
        )
        if model.transformers_model is not None:  # whose settings often cut a text at half of what it can read
            model.max_seq_length = token_limit(model.transformers_model, self.tokenizer)
        return model

    def score(
        self, texts: Sequence[str], descriptions: Sequence[str], wanted: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Return `(texts, descriptions)` scores in [0, 1] where `wanted`, and NaN elsewhere."""
        if self.present_at is not None and self.present_at <= self._text_floor:
            raise ValueError(
                f"{self.public_name} gives unrelated sentences a cosine of {self._text_floor:.2f}, so with "
                f"`present_at={self.present_at}` every concept would be present. Leave it out."
            )
        floor = self._text_floor if self.present_at is None else 0
        scores = _above(floor, self.cosines(texts, descriptions)) / (self.present_at or PRESENT_AT)
        return np.where(wanted, scores.clip(0, 1), np.nan).astype(np.float32)

    def cosines(self, texts: Sequence[str], descriptions: Sequence[str]) -> NDArray[np.float32]:
        # Apart, so that a new description cannot change the batches of texts, and with them the rounding.
        return self.embed(texts) @ self.embed(descriptions, as_queries=True).T

    def likeness(self, statements: Sequence[str]) -> NDArray[np.float32]:
        """Between each two statements: about 0 if they are unrelated and 1 if they are the same, for any model."""
        embeddings, unrelated = (self.embed(each, as_queries=True) for each in (statements, UNRELATED))
        return _above(_floor(unrelated @ unrelated.T), embeddings @ embeddings.T)

    def embed(self, texts: Sequence[str], as_queries: bool = False) -> NDArray[np.float32]:
        """Unit vectors."""
        prompts = self.model.prompts
        query = prompts["query"]
        # `encode_document` would stop at an empty "document" prompt, and neither method reads the default prompt.
        document = prompts["document"] or prompts.get("passage") or prompts.get("corpus", "")
        if not query and not document:
            query = document = prompts.get(self.model.default_prompt_name, "")
        embeddings = (self.model.encode_query if as_queries else self.model.encode_document)(
            list(map(self.as_text, texts)),
            prompt=query if as_queries else document,
            batch_size=self.batch_size,
            show_progress_bar=len(texts) >= MANY_TEXTS,
        )
        embeddings = embeddings.reshape(len(texts), self.model.get_embedding_dimension())
        return F.normalize(torch.from_numpy(embeddings).float()).numpy()

    @cached_property
    def _text_floor(self) -> float:
        return _floor(self.cosines(UNRELATED, UNRELATED))


def _floor(cosines: NDArray[np.float32]) -> float:
    mean = float(cosines[~np.eye(len(cosines), dtype=bool)].mean())
    return min(mean, 0.999) if mean > NEAR_ZERO else 0


def _above(floor: float, cosines: NDArray[np.float32]) -> NDArray[np.float32]:
    return (cosines - floor) / (1 - floor)

"""Models that say how far a concept applies to a text."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokens import token_limit
from .cache import cached_map
from .chat import Chat
from .deberta import skip_unused_work
from .languages import ENGLISH, Models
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

QUESTION = "Text: {text}\n\nStatement: {description}\n\nDoes the text support the statement? Answer yes or no."
CHAT_TEXT_CHARACTERS = 4000


class CosineScorer(LocalModel):
    """Scores by the cosine between embeddings. It is fast, and sees the topic more than what is claimed.

    The model's own pooling and prompts apply, with the texts as documents and the descriptions as queries. A score is
    0 at the cosine that the model gives to unrelated sentences, and 1 halfway from there to a cosine of 1: a text and
    a short statement about it rarely come closer.

    Args:
        model: A sentence-embedding model's Hub name or folder.
        present_at: In place of that scale, the cosine that earns the full score of 1. Lower ones score in proportion,
            and negative ones 0, so 1 gives the plain cosine.
        batch_size: How many inputs the model reads at once.
        device: Such as "cpu" or "cuda:1"; by default the best at hand.
        dtype: By default bfloat16 where the device is fast at it, and float32 elsewhere.

    Example:
        ```python
        rows = cbt.score_concepts(rows, concepts, scorer=cbt.CosineScorer("intfloat/e5-small-v2"))
        ```
    """

    def __init__(
        self,
        model: str | os.PathLike = ENGLISH.embedder,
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

    def likeness(self, statements: Sequence[str], others: Sequence[str] | None = None) -> NDArray[np.float32]:
        """To each of `others`, or to each other: about 0 if unrelated and 1 if the same, for any model."""
        embeddings, unrelated = (self.embed(each, as_queries=True) for each in (statements, UNRELATED))
        theirs = embeddings if others is None else self.embed(others, as_queries=True)
        return _above(_floor(unrelated @ unrelated.T), embeddings @ theirs.T)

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


def automatic_concept_scorer(device: str | torch.device | None = None) -> CosineScorer:
    """CB-LLM's ACS: plain cosines, of which only the positive ones are ever used."""
    return CosineScorer("sentence-transformers/all-mpnet-base-v2", present_at=1, device=device)


class PairScorer(ABC):
    """A scorer that pays for each pair, so its scores are budgeted and cached."""

    batch_size: int
    shortlister: CosineScorer

    @property
    @abstractmethod
    def description(self) -> str:
        """What a model card calls the source of these labels."""

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def _settings(self) -> object:
        """All that a score depends on besides its pair."""

    @abstractmethod
    def _score_batch(self, pairs: list[tuple[str, str]]) -> list[float]: ...

    def _length(self, text: str) -> int:
        return len(text)

    def _failure(self) -> str:
        return "The score was not a number."

    def score(
        self, texts: Sequence[str], descriptions: Sequence[str], wanted: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Return `(texts, descriptions)` scores in [0, 1] where `wanted`, and NaN elsewhere."""
        scores = np.full(wanted.shape, np.nan, dtype=np.float32)
        scores[wanted] = cached_map(
            self._score_batch,
            [(texts[row], descriptions[column]) for row, column in np.argwhere(wanted).tolist()],
            identity=self._settings(),
            batch_size=self.batch_size,
            task="Scoring pairs",
            warm_up=self.load,
            length=lambda pair: sum(map(self._length, pair)),
            failure=self._failure,
        )
        return scores


class EntailmentScorer(LocalModel, PairScorer):
    """Scores by the probability that the text entails the concept. It is truer, and costs a forward pass per pair.

    Args:
        model: The Hub name or folder of a classifier for natural language inference.
        max_length: The most tokens of a text to read at once; by default as many as the model can.
        max_windows: Read a longer text in up to this many windows, and take the highest score.
        shortlister: What suggests the pairs to score when the budget does not cover them all.
        batch_size: How many inputs the model reads at once.
        device: Such as "cpu" or "cuda:1"; by default the best at hand.
        dtype: By default bfloat16 where the device is fast at it, and float32 elsewhere.

    Example:
        ```python
        rows = cbt.score_concepts(rows, concepts, scorer=cbt.EntailmentScorer("facebook/bart-large-mnli"))
        ```
    """

    auto_class = AutoModelForSequenceClassification

    def __init__(
        self,
        model: str | os.PathLike = ENGLISH.quick_scorer,
        *,
        max_length: int | None = None,
        max_windows: int = 1,
        shortlister: CosineScorer | None = None,
        batch_size: int = 32,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if max_windows < 1 or (max_length is not None and max_length < 1):
            raise ValueError(f"`max_length` and `max_windows` must be at least 1, got {max_length}, {max_windows}.")
        super().__init__(model, batch_size, device, dtype)
        self.max_length, self.max_windows = max_length, max_windows
        self.shortlister = shortlister or CosineScorer(device=device)

    @property
    def description(self) -> str:
        return f"the entailment model {self.public_name}"

    def _load_model(self) -> PreTrainedModel:
        skip_unused_work(model := super()._load_model())
        return model

    def _settings(self) -> object:
        return self.identity, self.max_length, self.max_windows

    def _length(self, text: str) -> int:
        return _token_count(self.tokenizer, text)

    @torch.inference_mode()
    def _score_batch(self, pairs: list[tuple[str, str]]) -> list[float]:
        entailment, limit = self._entailment_index(), token_limit(self.model, self.tokenizer)
        pairs = [(self.as_text(text), self.as_text(description)) for text, description in pairs]
        windows = [self._windows(*pair, limit) for pair in pairs]
        scores = np.zeros(len(pairs))
        for nth in range(max(map(len, windows))):
            rows = [row for row, parts in enumerate(windows) if nth < len(parts)]
            premises, hypotheses = [windows[row][nth] for row in rows], [pairs[row][1] for row in rows]
            batch = self.tokenizer(
                premises, hypotheses, padding=True, truncation=True, max_length=limit, return_tensors="pt"
            )
            logits = self.model(**batch.to(self.device)).logits.float()
            # The softmax of a lone logit is always 1.
            is_apart = logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
            chances = logits.sigmoid() if is_apart else logits.softmax(-1)
            scores[rows] = np.maximum(scores[rows], chances[:, entailment].cpu().numpy())
        return scores.tolist()

    def _windows(self, text: str, description: str, limit: int) -> list[str]:
        room = max(limit - self.tokenizer.num_special_tokens_to_add(pair=True) - self._length(description), limit // 2)
        size = min(room, self.max_length or room)
        if self._length(text) <= size:
            return [text]
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        cuts = [0, *(start for start, _ in tokens["offset_mapping"][size::size]), len(text)]
        return [text[start:end] for start, end in pairwise(cuts[: self.max_windows + 1])]

    def _entailment_index(self) -> int:
        labels = self.model.config.id2label
        for index, label in labels.items():
            if label.lower().startswith("entail"):
                return index
        raise ValueError(
            f"{str(self.model_name)!r} is not an entailment model: its labels are {list(labels.values())}."
        )


@lru_cache(maxsize=2**14)
def _token_count(tokenizer: PreTrainedTokenizerBase, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class ChatScorer(PairScorer):
    """Scores by asking a chat model whether the text supports the concept."""

    def __init__(self, chat: Chat, embedder: str = ENGLISH.embedder) -> None:
        self.chat, self.batch_size = chat, chat.batch_size
        self.shortlister = CosineScorer(embedder, device=getattr(chat, "device", None))

    @property
    def description(self) -> str:
        return f"the chat model {self.chat.public_name}"

    def load(self) -> None:
        self.chat.load()

    def _settings(self) -> object:
        return self.chat.identity, QUESTION, CHAT_TEXT_CHARACTERS

    def _failure(self) -> str:
        return self.chat.failure

    def _score_batch(self, pairs: list[tuple[str, str]]) -> list[float]:
        questions = (QUESTION.format(text=text[:CHAT_TEXT_CHARACTERS], description=claim) for text, claim in pairs)
        return self.chat.agreement([[{"role": "user", "content": question}] for question in questions])


Scorer: TypeAlias = CosineScorer | PairScorer
ScorerLike: TypeAlias = Literal["cosine", "entailment"] | Scorer | Chat


def as_scorer(scorer: ScorerLike, models: Models = ENGLISH, strong: bool = False) -> Scorer:
    """What is not a scorer already gets its parts from `models`."""
    if isinstance(scorer, Scorer):
        return scorer
    if isinstance(scorer, Chat):
        return ChatScorer(scorer, models.embedder)
    if scorer == "cosine":
        return CosineScorer(models.embedder)
    if scorer == "entailment":
        name = models.scorer if strong else models.quick_scorer
        return EntailmentScorer(name, shortlister=CosineScorer(models.embedder))
    raise ValueError(
        "`scorer` must be 'entailment', 'cosine', an `EntailmentScorer`, a `CosineScorer`, a `ChatModel` or a "
        f"`ChatEndpoint`; got {scorer!r}."
    )

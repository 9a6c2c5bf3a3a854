"""The models that judge samples. None takes part in our training or calibration."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.labeling.languages import ENGLISH
from cb_transformers.reports.audit_language import language_batches, token_losses

from .concept_truth import JUDGE
from .plain import classify, plain_classifier

FLUENCY_MODEL = "openai-community/gpt2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RELEVANCE_MODEL = "sentence-transformers/all-mpnet-base-v2"
# Three to twelve words, and no item of a list or its heading.
LINE_OF_VERSE = re.compile(r'^"?[A-Z][^\s:]*(?: [^\s:]+){2,11} *$', re.MULTILINE)


class Judge:
    """A plain classifier of short texts."""

    def __init__(self, source: str | Path, max_length: int) -> None:
        self.model = AutoModelForSequenceClassification.from_pretrained(source)
        self.tokenizer, self.max_length = AutoTokenizer.from_pretrained(source), max_length

    @classmethod
    def trained(cls, cache: Path, rows: Dataset, labels: list[str], max_length: int = 32) -> "Judge":
        return cls(plain_classifier(cache, ENGLISH.embedder, rows, max_length, labels, num_train_epochs=2), max_length)

    def __call__(self, texts: list[str]) -> NDArray[np.int64]:
        return classify(self.model, self.tokenizer, texts, self.max_length)


class Fluency:
    def __init__(self) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(FLUENCY_MODEL)
        self.tokenizer = AutoTokenizer.from_pretrained(FLUENCY_MODEL)

    def __call__(self, openings: Sequence[str], texts: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Each text's summed negative log-likelihood after its opening, and its number of tokens."""
        rows = []
        for opening, text in zip(openings, texts, strict=True):
            before, after = [self.tokenizer.bos_token_id, *self.tokenizer.encode(opening)], self.tokenizer.encode(text)
            rows.append({"input_ids": before + after, "labels": [-100] * len(before) + after})
        losses, counts = token_losses(self.model, language_batches(Dataset.from_list(rows)))
        return losses.numpy(), counts.numpy()


class ReplyJudges:
    def __init__(self, requests: list[str]) -> None:
        self.entailment = cbt.EntailmentScorer(JUDGE, batch_size=16)
        self.embedder, self.requests = cbt.CosineScorer(RELEVANCE_MODEL), requests

    def find(self, replies: Sequence[str], description: str) -> NDArray[np.bool_]:
        """The entailment model cannot see verse, so a poem is told by its lines."""
        if description.endswith("is a poem."):
            return np.array([len(LINE_OF_VERSE.findall(reply)) >= 3 for reply in replies])
        claim, wanted = description.replace("The reply", "This text"), np.array([[bool(x.strip())] for x in replies])
        return self.entailment.score(replies, [claim], wanted)[:, 0] >= 0.5

    def are_about(self, requests: Sequence[str], replies: Sequence[str]) -> NDArray[np.bool_]:
        """Whether no other of the known requests is closer to the reply."""
        closest = (self.embedder.embed(replies) @ self.embedder.embed(self.requests).T).argmax(1)
        return np.array(self.requests)[closest] == requests

"""The models that judge samples. None takes part in our training or calibration."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.labeling.cache import cached_map
from cb_transformers.labeling.languages import ENGLISH
from cb_transformers.reports.audit_language import language_batches, token_losses

from .plain import classify, plain_classifier

FLUENCY_MODEL = "openai-community/gpt2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTION_MODEL, RELEVANCE_MODEL = "google/flan-t5-base", "sentence-transformers/all-mpnet-base-v2"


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
        self.model = AutoModelForSeq2SeqLM.from_pretrained(QUESTION_MODEL)
        self.tokenizer = AutoTokenizer.from_pretrained(QUESTION_MODEL)
        self.embedder, self.requests = cbt.CosineScorer(RELEVANCE_MODEL), requests

    def says_yes(self, replies: Sequence[str], question: str) -> NDArray[np.bool_]:
        yes, no = (self.tokenizer.encode(word)[0] for word in ("yes", "no"))

        @torch.no_grad()
        def ask(prompts: list[str]) -> list[bool]:
            start = torch.full((len(prompts), 1), self.model.config.decoder_start_token_id)
            inputs = self.tokenizer(prompts, padding=True, return_tensors="pt")
            logits = self.model(**inputs, decoder_input_ids=start).logits
            return (logits[:, 0, yes] > logits[:, 0, no]).tolist()

        prompts = [f"Text: {reply}\n\nQuestion: {question} Answer yes or no." for reply in replies]
        return np.array(cached_map(ask, prompts, identity=[QUESTION_MODEL], batch_size=16, task="Judging"))

    def are_about(self, requests: Sequence[str], replies: Sequence[str]) -> NDArray[np.bool_]:
        """Whether no other of the known requests is closer to the reply."""
        closest = (self.embedder.embed(replies) @ self.embedder.embed(self.requests).T).argmax(1)
        return np.array(self.requests)[closest] == requests

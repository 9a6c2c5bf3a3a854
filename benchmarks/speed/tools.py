"""The steps around a model, beside the tools that a user would otherwise use."""

import csv
import io
import os
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, pipeline

import cb_transformers as cbt
from cb_transformers.cli import predict as predict_command
from cb_transformers.data.tokens import DEFAULT_MAX_LENGTH
from cb_transformers.fitting.sparse_head import DEFAULT_PENALTY, solve_elastic_net
from cb_transformers.labeling import cache
from cb_transformers.labeling.embeddings import DEFAULT_ENCODER
from cb_transformers.labeling.languages import ENGLISH
from cb_transformers.modeling.losses import L1_SHARE, elastic_net

from ..common import time_ratio
from ..concept_truth import human_labels
from ..image_sets import load_image_set
from ..spreadsheet import cebab
from ..text_sets import CEBAB_CONCEPTS, load_set
from .onnx_peers import CROSS_ENCODER, PIPELINE, onnx_peer

SCORED_TEXTS = 100
SHORT_TEXT = "The soup was cold, but our waiter could not have been kinder."


class Last:
    """Calls a function, and keeps its last result for the check that both sides agree."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __call__(self) -> None:
        self.result = self.function()


def uncached(function: Callable[[], Any]) -> Callable[[], Any]:
    def call() -> Any:
        with TemporaryDirectory() as folder, patch.object(cache, "cached_assets_path", return_value=Path(folder)):
            return function()

    return call


def review_classifier(options: Namespace) -> Path:
    comparison = cebab(options.data / "text", "test", options.cache)
    comparison.bottleneck("ours")
    return comparison.folder / "ours"


def predict(options: Namespace) -> Iterator[list[str]]:
    """Each side loads its model. Ours also reads the file, and writes each row's reasons."""
    folder, file = str(review_classifier(options)), options.data / "text" / "yelp_polarity" / "test.jsonl"
    texts = list(load_set(options.data / "text", "yelp_polarity", "test")["text"])

    def ours() -> list[str]:
        with redirect_stdout(io.StringIO()) as table:
            predict_command(folder, str(file), device="cpu")
        return [row["label"] for row in csv.DictReader(io.StringIO(table.getvalue()))]

    def stock(model: str) -> list[str]:
        classify = pipeline("text-classification", model, device="cpu")
        return [row["label"] for row in classify(texts, batch_size=32, truncation=True, max_length=DEFAULT_MAX_LENGTH)]

    times = time_ratio(found := Last(ours), lambda: stock(ENGLISH.embedder), 3)
    same = sum(np.equal(found.result, stock(folder)))
    yield [f"`predict`, {len(texts):,} Yelp reviews, s", *times, f"{same:,} labels as in the pipeline"]
    if options.onnx_python:
        request = {"inputs": texts, "batch_size": 32, "truncation": True, "max_length": DEFAULT_MAX_LENGTH}
        with onnx_peer(options.onnx_python, PIPELINE, ENGLISH.embedder) as ask:
            yield ["the same beside ONNX, s", *time_ratio(ours, partial(ask, request), 3), ""]


def entailment(options: Namespace) -> Iterator[list[str]]:
    from sentence_transformers import CrossEncoder

    rows = load_set(options.data / "text", "cebab", "test", SCORED_TEXTS)
    concepts, texts = cbt.ConceptSet.load(CEBAB_CONCEPTS), list(rows["text"])
    pairs = [(text, description) for text in texts for description in concepts.descriptions]
    wanted = np.ones((len(texts), len(concepts)), dtype=bool)
    default = cbt.EntailmentScorer(device="cpu")

    def in_torch(dtype: torch.dtype) -> Callable[[], Any]:
        peer = CrossEncoder(default.model_name, device="cpu", model_kwargs={"dtype": dtype})
        return lambda: peer.predict(pairs, apply_softmax=True)[:, 0]

    def compare(dtype: torch.dtype, name: str, peer: Callable[[], Any]) -> list[str]:
        scorer = cbt.EntailmentScorer(device="cpu", dtype=dtype)
        sides = Last(uncached(lambda: scorer.score(texts, concepts.descriptions, wanted))), Last(peer)
        times, truth = time_ratio(*sides, 5), human_labels(rows, concepts.names)
        aucs = " and ".join(f"{cbt.concept_auc(np.reshape(side.result, wanted.shape), truth):.4f}" for side in sides)
        return [
            f"entailment, {len(pairs):,} pairs, {dtype} beside {name}, s".replace("torch.", ""),
            *times,
            f"AUC {aucs}",
        ]

    for own, theirs in dict.fromkeys([(default.dtype, torch.float32), (torch.float32,) * 2, (default.dtype,) * 2]):
        yield compare(own, str(theirs), in_torch(theirs))
    if options.onnx_python:
        with onnx_peer(options.onnx_python, CROSS_ENCODER, default.model_name) as ask:
            yield compare(default.dtype, "ONNX", partial(ask, pairs))


def made_concepts(rows: int, concepts: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Activations as a backbone gives them: they follow the class and a few shared factors. 5% of rows mislead."""
    torch.manual_seed(0)
    labels = torch.randint(classes, (rows,))
    shown = torch.where(torch.rand(rows) < 0.05, torch.randint(classes, (rows,)), labels)
    own = shown[:, None] == torch.arange(concepts) % classes
    shared = torch.randn(rows, 32) @ torch.randn(32, concepts) / 32**0.5
    return (4 * torch.rand(concepts) * own + 1.5 * shared + 0.5 * torch.randn(rows, concepts) - 2.5).sigmoid(), labels


def sparse_head(options: Namespace) -> Iterator[list[str]]:
    features, labels = made_concepts(20_000, 476, 14)

    def objective(weight: Any, bias: Any) -> float:
        weight, bias = torch.as_tensor(weight).double(), torch.as_tensor(bias).double()
        return float(
            F.cross_entropy(features.double() @ weight.T + bias, labels) + DEFAULT_PENALTY * elastic_net(weight)
        )

    def saga() -> tuple[Any, Any]:
        strength = 1 / (DEFAULT_PENALTY * len(labels))
        model = LogisticRegression(solver="saga", l1_ratio=L1_SHARE, C=strength, max_iter=1000, random_state=0)
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            model.fit(features.numpy(), labels.numpy())
        return model.coef_, model.intercept_

    start = torch.zeros(14, 476), torch.zeros(14)
    ours, theirs = Last(lambda: solve_elastic_net(features, labels, start, DEFAULT_PENALTY)), Last(saga)
    times = time_ratio(ours, theirs, 3)
    yield [
        "the sparse head, s",
        *times,
        f"objective {objective(*ours.result):.7f} and {objective(*theirs.result):.7f}",
    ]


def viral_training(options: Namespace) -> Iterator[list[str]]:
    data = load_image_set(options.data / "images" / "awa10", "test")
    encoder, classes = AutoModel.from_pretrained(DEFAULT_ENCODER), data.train.features["label"].names
    model = cbt.VIRALForImageClassification.from_backbone(encoder, data.attributes, classes)
    rows = data.train.remove_columns("image").add_column(
        "image_embeds", cbt.embed_pictures(model, data.train).tolist()
    )

    def train() -> None:
        args = cbt.CBTrainingArguments(gettempdir(), use_cpu=True, save_strategy="no", disable_tqdm=True)
        model.bottleneck.reset_parameters()
        cbt.CBTrainer(model, args, train_dataset=rows).train()

    times = time_ratio(train, uncached(lambda: cbt.embed_pictures(model, data.train)), 1)
    yield [f"VIRAL training, {len(rows)} images, s", *times, ""]


@torch.inference_mode()
def onnx(options: Namespace) -> Iterator[list[str]]:
    import onnxruntime

    model = AutoModel.from_pretrained(review_classifier(options))
    with TemporaryDirectory() as folder:
        cbt.export_onnx(model, file := os.path.join(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(file)
    batch = model.processing_class([SHORT_TEXT], return_token_type_ids=False, return_tensors="pt")
    feed = {name: values.numpy() for name, values in batch.items()}
    feed["intervene"] = np.full((1, model.config.num_concepts), np.nan, dtype=np.float32)
    # In runs of 100, since each side's threads spin for a while after a call, and would slow the other's.
    ours = Last(lambda: [session.run(None, feed)[0] for _ in range(100)][-1])
    theirs = Last(lambda: [model(**batch).logits for _ in range(100)][-1].numpy())
    times = time_ratio(ours, theirs, 11)
    yield [
        "one short text in ONNX Runtime, 100 times, s",
        *times,
        f"logits within {abs(ours.result - theirs.result).max():.0e}",
    ]

"""How time grows with rows, concepts and classes, and whether `predict` streams.

The backbones are tiny and random, so that the time is that of this package's own code.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import cb_transformers as cbt

from ..common import print_table
from .backbones import numbered, word_tokenizer
from .tools import uncached

WORDS, TEXT_WORDS, WIDTH = 1000, 12, 64
LAYERS = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
# Prints its peak in KiB. `ru_maxrss` would include the parent's.
PREDICT = """
import re, sys
from cb_transformers.cli import predict
predict(sys.argv[1], sys.argv[2], device="cpu")
print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0], file=sys.stderr)
"""


class Size(NamedTuple):
    rows: int = 2000
    concepts: int = 24
    classes: int = 4


def texts(size: Size) -> list[str]:
    """The first word of a text gives away its class."""
    words = np.random.default_rng(0).integers(WORDS, size=(size.rows, TEXT_WORDS))
    words[:, 0] = np.arange(size.rows) % size.classes
    return [" ".join(f"w{word}" for word in row) for row in words.tolist()]


def backbone(family: str, auto_class: Any = AutoModel, **settings: Any) -> Any:
    torch.manual_seed(0)
    return auto_class.from_config(AutoConfig.for_model(family, **LAYERS, vocab_size=WORDS + 3, **settings))


def classifier(size: Size) -> Any:
    names = numbered("concept", size.concepts), numbered("class", size.classes)
    return cbt.CBLLMForSequenceClassification.from_backbone(
        backbone("bert"), *names, processing_class=word_tokenizer(WORDS)
    )


def steps(size: Size, folder: str) -> dict[str, Callable[[], object]]:
    classes, concepts = np.arange(size.rows) % size.classes, numbered("concept", size.concepts)
    data = Dataset.from_dict({"text": texts(size), "label": classes})
    present = classes[:, None] == np.arange(size.concepts) % size.classes
    labeled = data.add_column("concept_labels", present.astype(float).tolist())
    embeds = torch.randn(size.classes, WIDTH)[classes] + torch.randn(size.rows, WIDTH)
    images = Dataset.from_dict({"image_embeds": embeds.numpy(), "label": classes})

    backbone("bert", AutoModelForSequenceClassification, id2label={0: "entailment", 1: "no"}).save_pretrained(folder)
    word_tokenizer(WORDS).save_pretrained(folder)
    scorer = cbt.EntailmentScorer(folder, shortlister=cbt.CosineScorer(folder))
    statements = [f"w{number}" for number in range(size.concepts)]
    text_model = classifier(size)
    language_model = cbt.CBLLMForCausalLM.from_backbone(
        backbone("llama", AutoModelForCausalLM), concepts, processing_class=word_tokenizer(WORDS), exclusive=False
    )
    viral = cbt.VIRALForImageClassification.from_backbone(
        AutoModel.from_config(AutoConfig.for_model("siglip", text_config=LAYERS, vision_config=LAYERS)),
        concepts,
        numbered("class", size.classes),
        concept_embeddings=torch.randn(size.concepts, WIDTH),
    )

    def train(model: Any, rows: Dataset, epochs: int) -> Callable[[], object]:
        args = cbt.CBTrainingArguments(folder, num_train_epochs=epochs, use_cpu=True, save_strategy="no")
        return lambda: cbt.CBTrainer(model, args, train_dataset=rows).train()

    return {
        "`score_concepts`": uncached(lambda: cbt.score_concepts(data, statements, scorer=scorer)),
        "training the text classifier": train(text_model, labeled, 1),
        "`fit_head` at 5 concepts per class": lambda: cbt.fit_head(text_model, data, concepts_per_class=5),
        "`explain`": lambda: cbt.explain(text_model, data).to_dict(),
        "`audit`": lambda: cbt.audit(text_model, labeled, train_data=labeled, scorer=None),
        "training and calibrating the language model": train(language_model, labeled.remove_columns("label"), 1),
        "training the image classifier": train(viral, images, 4),
    }


def seconds(size: Size) -> dict[str, float]:
    found = {}
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        for name, step in steps(size, folder).items():
            start = time.perf_counter()
            step()
            found[name] = time.perf_counter() - start
    return found


def streaming(rows: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        classifier(Size()).save_pretrained(folder)
        (file := Path(folder, "rows.csv")).write_text("\n".join(["text", *texts(Size(rows))]))
        start = time.perf_counter()
        command = [sys.executable, "-c", PREDICT, folder, file]
        run = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return [f"{rows:,}", f"{time.perf_counter() - start:.0f}", f"{int(run.stderr.split()[-1]) / 2**10:.0f}"]


def main() -> None:
    seconds(Size(rows=100, concepts=4))  # loads the libraries
    usual = seconds(Size())
    larger = [seconds(Size(**{name: 10 * value})) for name, value in Size()._asdict().items()]
    print_table(
        ["work", "seconds", *(f"times as long with 10 times the {name}" for name in Size._fields)],
        [[name, f"{usual[name]:.2f}", *(f"{each[name] / usual[name]:.1f}" for each in larger)] for name in usual],
    )
    print_table(["rows through `predict`", "seconds", "peak MiB"], [streaming(100_000), streaming(1_000_000)])


if __name__ == "__main__":
    main()

import gc
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from functools import partial

import pytest
import torch
from huggingface_hub import cached_assets_path
from hypothesis import settings
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.utils import logging

from cb_transformers.data import image_folders
from cb_transformers.labeling import cache

from . import tiny

# Tiny models gain nothing from more, and the tests run in two processes.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")

LONGEST_FILES = {"test_docs.py", "test_slow.py", "test_trainer.py", "test_distributed.py"}


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(autouse=True, scope="module")
def frozen_libraries():
    """Every `Trainer.train` collects garbage, which takes half a second if it has to walk through the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """Each test starts without cached scores, and so do the processes that it starts."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(folder))
    for name in ("CB_TRANSFORMERS_DISABLE_CACHE", "CB_TRANSFORMERS_CACHE_SIZE", "CB_TRANSFORMERS_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for module in (cache, image_folders):
        monkeypatch.setattr(module, "cached_assets_path", partial(cached_assets_path, assets_dir=folder))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny entailment model, which also serves to embed."""
    folder = tiny.save_backbone(
        tmp_path_factory.mktemp("nli"),
        "bert",
        AutoModelForSequenceClassification,
        id2label={0: "neutral", 1: "contradiction", 2: "ENTAILMENT"},
    )
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A plain model that knows the toy language."""
    model, tokenizer = tiny.backbone("llama", AutoModelForCausalLM), tiny.tokenizer()
    tokenizer.pad_token = "<pad>"
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for rows in tiny.topic_data(3200, seed=5).iter(32):
        batch = tokenizer([f"<end> {text} <end>" for text in rows["text"]], padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("pretrained")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def short_calibration(monkeypatch):
    """Two strengths and samples of a few tokens, for tests that ask nothing of how well a model steers."""
    monkeypatch.setattr("cb_transformers.fitting.calibration.STRENGTHS", (2.0, 6.0))
    monkeypatch.setattr("cb_transformers.fitting.sampling.SAMPLE_TOKENS", 6)


@pytest.fixture
def warnings_logged(caplog):
    """`caplog`, hearing transformers' logger, through which the package warns."""
    logging.add_handler(caplog.handler)
    yield caplog
    logging.get_logger().removeHandler(caplog.handler)

"""Two processes on the CPU, under DDP and under FSDP2, give what one process does."""

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from ..processes import ROOT, python

pytestmark = pytest.mark.slow

TRAIN = """
import os, shutil, sys
from pathlib import Path
import torch
from peft import LoraConfig
from torch.distributed.tensor import DTensor
import cb_transformers as cbt
from cb_transformers.labeling.embeddings import ImageEmbedder
from tests import tiny, tiny_vision as vision

root, processes = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"])

def train(kind, mode, lora, resume=None):
    build, make_data = tiny.KINDS.get(kind, (vision.classifier, vision.image_data))
    name = f"{mode}-{kind}-{'lora' if lora else 'full'}"
    args = tiny.arguments(
        root / (name + "-resumed" * bool(resume)), per_device_train_batch_size=8 // processes, ddp_backend="gloo",
        gradient_accumulation_steps=2, max_steps=4, learning_rate=1e-3 if kind in tiny.KINDS else None,
        bottleneck_learning_rate=1e-3,
        fsdp=mode == "fsdp" or None, save_strategy="steps", save_steps=2,
        calibration_samples=4 * (kind == "language_model"),
        train_sampling_strategy="sequential", adam_epsilon=1e-3,
    )
    data = make_data(64).to_iterable_dataset() if mode == "stream" else make_data(64)
    trainer = cbt.CBTrainer(build(), args, None, data, make_data(9), peft_config=LoraConfig() if lora else None)
    trainer.train(resume and str(root / name / resume))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    state = trainer.model.state_dict()
    assert not any(isinstance(each, DTensor) for key, each in state.items() if "bottleneck" in key)
    weights = [each for key, each in state.items() if "bottleneck" not in key]
    shards = sum(each.to_local().numel() for each in weights if isinstance(each, DTensor))
    whole = sum(each.numel() for each in weights)
    assert 0.45 * whole < shards < 0.55 * whole if mode == "fsdp" else not shards

for kind in tiny.KINDS:
    for lora in (False, True):
        for mode in ["one"] if processes == 1 else ["ddp", "fsdp", "stream"]:
            train(kind, mode, lora)
        if processes > 1:
            train(kind, "fsdp", lora, "checkpoint-2")

# The gate's noise differs between processes, as dropout would.
from unittest.mock import patch
with patch("torch.randn_like", torch.zeros_like), patch("torch.Tensor.exponential_", lambda self: self.fill_(1)):
    train("images", "one" if processes == 1 else "ddp", False)

# Scoring and embedding, slowed so that both processes are at work together.
import time
done = []
def counting(function):
    def counted(self, batch):
        done.append(len(batch))
        time.sleep(0.3)
        return function(self, batch)
    return counted
cbt.EntailmentScorer._score_batch = counting(cbt.EntailmentScorer._score_batch)
ImageEmbedder.compute = counting(ImageEmbedder.compute)
texts, images, viewer = tiny.topic_data(80), vision.image_data(160, seed=2), vision.classifier()
scorer, results = cbt.EntailmentScorer(sys.argv[2], batch_size=8), {}
for name, work in {
    "scores": lambda: torch.tensor(tiny.scores(cbt.score_concepts(texts, ["soup"], scorer=scorer))),
    "embeds": lambda: cbt.embed_pictures(viewer, images),
}.items():
    if processes > 1:
        torch.distributed.barrier()
    done.clear()
    results |= {name: work(), f"{name} share": torch.tensor(len(done) / 10)}
from safetensors.torch import save_file
save_file(results, root / f"work-{os.environ['RANK']}-of-{processes}")
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory, encoder):
    root = tmp_path_factory.mktemp("distributed")
    (root / "train.py").write_text(TRAIN)
    for processes in (2, 1):
        launch = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", processes)
        environment = {"PYTHONPATH": str(ROOT), "HF_ASSETS_CACHE": str(root / f"cache-{processes}")}
        python(*launch, root / "train.py", root, encoder, **environment)
    return root


@pytest.mark.parametrize("run", ["ddp-{}", "fsdp-{}", "fsdp-{}-resumed", "stream-{}"])
@pytest.mark.parametrize("case", ["classifier-full", "classifier-lora", "language_model-full", "language_model-lora"])
def test_two_processes_train_the_model_that_one_does_with_its_fits(root, case, run):
    one, two = (load_file(root / name.format(case) / "model.safetensors") for name in ("one-{}", run))
    for weights in (one, two):
        # The eraser is their product, and its two factors are fixed only up to a rotation.
        for name in [name for name in weights if name.endswith("eraser.probes")]:
            weights[name] = weights.pop(name.replace("probes", "directions")).T @ weights[name]
            assert weights[name].any()
    assert_close(two, one, atol=2e-3, rtol=1e-3)
    assert all((two[name] == 0).equal(one[name] == 0) for name in one if name.endswith("bottleneck.head.weight"))


def test_two_processes_train_the_image_classifier_that_one_does(root):
    one, two = (load_file(root / f"{mode}-images-full" / "model.safetensors") for mode in ("one", "ddp"))
    assert_close(two, one, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["scores", "embeds"])
def test_each_process_scores_and_embeds_a_share_and_gets_the_whole(root, name):
    one = load_file(root / "work-0-of-1")
    for rank in (0, 1):
        two = load_file(root / f"work-{rank}-of-2")
        assert_close(two[name], one[name])
        assert two[f"{name} share"] < 0.85 < one[f"{name} share"]

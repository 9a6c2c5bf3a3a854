"""What each process of `test_distributed.py` runs."""

import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

import cb_transformers as cbt
from cb_transformers.labeling.embeddings import ImageEmbedder

from .. import tiny
from .. import tiny_vision as vision

PROCESSES = int(os.environ.get("WORLD_SIZE", 1))


def train(root, kind, mode, lora, resume=None, rows=64, **settings):
    build, make_data = tiny.KINDS.get(kind, (vision.classifier, vision.image_data))
    name = f"{mode}-{kind}-{'lora' if lora else 'full'}"
    usual = {"calibration_samples": 4 * (kind == "language_model"), "train_sampling_strategy": "sequential"}
    args = tiny.arguments(
        Path(root, name + "-resumed" * bool(resume)),
        per_device_train_batch_size=8 // PROCESSES,
        ddp_backend="gloo" if PROCESSES > 1 else None,
        gradient_accumulation_steps=2,
        max_steps=4,
        learning_rate=1e-3 if kind in tiny.KINDS else None,
        bottleneck_learning_rate=1e-3,
        fsdp=mode == "fsdp" or None,
        save_strategy="steps",
        save_steps=2,
        adam_epsilon=1e-3,
        **usual | settings,
    )
    data = make_data(rows).to_iterable_dataset() if mode == "stream" else make_data(rows)
    trainer = cbt.CBTrainer(build(), args, None, data, make_data(9), peft_config=LoraConfig() if lora else None)
    assert trainer.accelerator.num_processes == (1 if mode == "one" else 2)
    trainer.train(resume and str(Path(root, name, resume)))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    state = trainer.model.state_dict()
    assert not any(isinstance(each, DTensor) for key, each in state.items() if "bottleneck" in key)
    weights = [each for key, each in state.items() if "bottleneck" not in key]
    shards = sum(each.to_local().numel() for each in weights if isinstance(each, DTensor))
    whole = sum(each.numel() for each in weights)
    assert 0.45 * whole < shards < 0.55 * whole if mode == "fsdp" else not shards


def train_briefly(root):
    """Two epochs of each text model, with the rows in the order that it takes by default."""
    for kind, mode, lora in (("classifier", "ddp", False), ("language_model", "fsdp", True)):
        settings = {"rows": 32, "calibration_samples": 0, "train_sampling_strategy": None}
        train(root, kind, mode if PROCESSES > 1 else "one", lora, **settings)


def train_all(root):
    for kind in tiny.KINDS:
        for lora in (False, True):
            for mode in ["one"] if PROCESSES == 1 else ["ddp", "fsdp", "stream"]:
                train(root, kind, mode, lora)
            if PROCESSES > 1:
                train(root, kind, "fsdp", lora, "checkpoint-2")
    # The gate's noise differs between processes, as dropout would.
    with patch("torch.randn_like", torch.zeros_like), patch("torch.Tensor.exponential_", lambda self: self.fill_(1)):
        train(root, "images", "one" if PROCESSES == 1 else "ddp", False)


def score_and_embed(root, encoder):
    """Slowed, so that both processes are at work together."""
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
    scorer, results = cbt.EntailmentScorer(encoder, batch_size=8), {}
    for name, work in {
        "scores": lambda: torch.tensor(tiny.scores(cbt.score_concepts(texts, ["soup"], scorer=scorer))),
        "embeds": lambda: cbt.embed_pictures(viewer, images),
    }.items():
        if PROCESSES > 1:
            torch.distributed.barrier()
        done.clear()
        results |= {name: work(), f"{name} share": torch.tensor(len(done) / 10)}
    save_file(results, Path(root, f"work-{os.environ['RANK']}-of-{PROCESSES}"))


if __name__ == "__main__":
    train_all(sys.argv[1])
    score_and_embed(*sys.argv[1:])

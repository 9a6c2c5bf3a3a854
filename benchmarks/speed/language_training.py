"""Training the language model with LoRA, beside the stock Trainer."""

import gc
import re
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import cb_transformers as cbt
from cb_transformers.data.batches import Collator

from ..common import time_ratio
from ..language_models import LORA_RANK
from ..plain import train_quietly
from .backbones import BACKBONES, load, random_tokens, short_name, word_tokenizer
from .inference import TOPICS


@dataclass
class Run:
    """A whole `train()`, without calibration. The eraser reads as large a share of `rows` as it would of 2,000."""

    backbone: str
    device: torch.device
    rows: int
    tokens: int
    batch_size: int
    epochs: int

    def trainer(self, ours: bool) -> Trainer:
        model = load(self.backbone, AutoModelForCausalLM, self.device)
        data = Dataset.from_dict({"input_ids": random_tokens(model, self.rows, self.tokens).tolist()})
        lora = LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        on_cpu = self.device.type == "cpu"
        settings = {"output_dir": tempfile.gettempdir(), "use_cpu": on_cpu, "bf16": not on_cpu, "learning_rate": 1e-4}
        settings |= {"per_device_train_batch_size": self.batch_size, "num_train_epochs": self.epochs}
        settings |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        if not ours:
            return Trainer(get_peft_model(model, lora), TrainingArguments(**settings), Collator(0, True), data)
        return cbt.CBTrainer(
            cbt.CBLLMForCausalLM.from_backbone(model, TOPICS, processing_class=word_tokenizer()),
            cbt.CBTrainingArguments(**settings, eraser_rows=self.rows, calibration_samples=0),
            train_dataset=data.add_column("label", [TOPICS[row % len(TOPICS)] for row in range(self.rows)]),
            peft_config=lora,
        )

    def time(self, rounds: int) -> list[str]:
        return time_ratio(self.trainer(ours=True).train, self.trainer(ours=False).train, rounds)

    def memory(self) -> list[str]:
        if self.device.type == "cpu":  # each in a process of its own, since a process's peak never falls
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
                ours, theirs = pool.map(self.peak, [True, False])
        else:
            ours, theirs = map(self.peak, [True, False])
        return [f"{ours / 2**30:.2f}", f"{theirs / 2**30:.2f}", f"{ours / theirs:.3f}"]

    def peak(self, ours: bool) -> int:
        """In bytes, with the weights. On the CPU it is that of the whole process, libraries included."""
        if self.device.type == "cpu":
            train_quietly(self.trainer(ours))
            return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train_quietly(self.trainer(ours))
        return torch.cuda.max_memory_allocated() - before


def lora(options: Namespace) -> Iterator[list[str]]:
    name = BACKBONES["language"][options.device.type][0]
    rows, tokens = (64, 40) if options.device.type == "cpu" else (128, 128)
    for epochs in (3, 1):
        run = Run(name, options.device, rows, tokens, 16, epochs)
        yield [f"training with LoRA, {short_name(name)}, {epochs} epochs, s", *run.time(3), ""]
    yield ["the same, peak GiB", *run.memory(), ""]


def large_vocabulary(options: Namespace) -> Iterator[list[str]]:
    run = Run("narrow Llama", options.device, rows=4, tokens=2048, batch_size=1, epochs=1)
    yield ["training with 150,000 words and 2,048 tokens, peak GiB", *run.memory(), ""]

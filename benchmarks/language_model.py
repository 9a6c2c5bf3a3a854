"""The language model's reading, perplexity and steering on AG News, beside plain fine-tuning of the same backbone."""

import math
from argparse import Namespace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

import cb_transformers as cbt

from .common import JUDGE_START, TOPICS, interval, load_splits, parse_arguments, print_table, read_rows
from .plain import classify, plain_classifier, plain_language_model, train_quietly

BACKBONE = "distilbert/distilgpt2"
JUDGE_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
FLUENCY_MODEL = "openai-community/gpt2"
MAX_LENGTH = 40
EPOCHS = 1
LORA_RANK = 16
HELD_OUT_ROWS = 2000
SAMPLE_TOKENS = 28
SAMPLES_PER_TOPIC = 200
UNSTEERED_SAMPLES = 400


class Judge:
    """A plain classifier of short texts, trained on rows that the language models never see."""

    max_length = 32

    def __init__(self, options: Namespace) -> None:
        rows = Dataset.from_list(read_rows(options.data, "train")[JUDGE_START:])
        folder = plain_classifier(options.cache, JUDGE_BACKBONE, rows, self.max_length, num_train_epochs=2)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def __call__(self, texts: list[str]) -> np.ndarray:
        return classify(self.model, self.tokenizer, texts, self.max_length)


def train_both(options: Namespace, train: Dataset, seed: int) -> tuple[Any, Any, cbt.CBTrainer]:
    """Return the plain model and ours, both as reloaded from disk, and our trainer for its tokenising."""
    set_seed(seed)
    folder = options.cache / f"our-language-model-{seed}"
    args = cbt.CBTrainingArguments(
        str(folder),
        num_train_epochs=EPOCHS,
        max_length=MAX_LENGTH,
        split_long_texts=False,
        save_strategy="no",
        seed=seed,
    )
    model = cbt.CBLLMForCausalLM.from_backbone(BACKBONE, TOPICS)
    trainer = cbt.CBTrainer(
        model, args, train_dataset=train, peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK)
    )
    if not options.reuse:
        train_quietly(trainer)
        trainer.save_model()
    tokens = trainer.train_dataset.select_columns(["input_ids"])
    plain = plain_language_model(options.cache, BACKBONE, tokens, trainer.data_collator, LORA_RANK, EPOCHS, seed)
    return AutoModelForCausalLM.from_pretrained(plain), AutoModel.from_pretrained(folder), trainer


@torch.no_grad()
def read(model: Any, input_ids: torch.Tensor, lengths: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each right-padded row's summed negative log-likelihood, and the concept that ours reads most along it."""
    losses, concepts = [], []
    for ids, length in zip(input_ids.split(16), lengths.split(16), strict=True):
        out = model(ids, attention_mask=(mask := torch.arange(ids.shape[1]) < length[:, None]).long())
        targets = F.pad(ids.masked_fill(~mask, -100)[:, 1:], (0, 1), value=-100)
        losses += (
            F.cross_entropy(out.logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(ids).sum(1).tolist()
        )
        if "concepts" in out:
            in_text = mask & (ids != model.generation_config.eos_token_id)
            concepts += (out.concepts * in_text[..., None]).sum(1).argmax(-1).tolist()
    return np.array(losses), np.array(concepts)


def sample(model: Any, start: int, count: int, **kwargs: Any) -> torch.Tensor:
    """`count` texts from the empty prompt, each with its start token."""
    settings = {
        "do_sample": True,
        "temperature": 1.0,
        "top_k": 50,
        "min_new_tokens": SAMPLE_TOKENS,
        "max_new_tokens": SAMPLE_TOKENS,
    }
    prompts = torch.full((count, 1), start).split(100)
    return torch.cat(
        [
            model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=start, **settings, **kwargs)
            for ids in prompts
        ]
    )


def distinct_bigrams(tokens: list[int]) -> float:
    return len(set(pairwise(tokens))) / (len(tokens) - 1)


def report_held_out(plain: Any, ours: Any, batch: dict[str, torch.Tensor], truth: np.ndarray) -> None:
    lengths = batch["attention_mask"].sum(1)
    (plain_loss, _), (our_loss, concepts) = (read(model, batch["input_ids"], lengths) for model in (plain, ours))
    tokens = lengths.numpy() - 1
    print_table(
        ["held-out rows", "measured"],
        [
            ["concept accuracy", interval(concepts == truth)],
            ["perplexity, plain", f"{math.exp(plain_loss.sum() / tokens.sum()):.2f}"],
            ["perplexity, ours", f"{math.exp(our_loss.sum() / tokens.sum()):.2f}"],
            [
                "ours / plain",
                interval(our_loss - plain_loss, tokens, statistic=lambda gap, count: math.exp(gap / count)),
            ],
        ],
    )


def report_steering(plain: Any, ours: Any, judge: Judge) -> None:
    tokenizer, fluency = ours.processing_class, AutoModelForCausalLM.from_pretrained(FLUENCY_MODEL)
    start = tokenizer.bos_token_id
    steered = {topic: sample(ours, start, SAMPLES_PER_TOPIC, intervene=topic) for topic in TOPICS}
    unsteered = {name: sample(model, start, UNSTEERED_SAMPLES) for name, model in (("plain", plain), ("ours", ours))}
    texts = {topic: tokenizer.batch_decode(ids, skip_special_tokens=True) for topic, ids in steered.items()}
    obeyed = {topic: judge(texts[topic]) == index for index, topic in enumerate(TOPICS)}

    def quality(ids: torch.Tensor) -> list[str]:
        losses, _ = read(fluency, ids, torch.full((len(ids),), ids.shape[1]))
        return [
            interval([distinct_bigrams(row[1:]) for row in ids.tolist()]),
            interval(losses / SAMPLE_TOKENS, statistic=math.exp, digits=0),
        ]

    rows = [[f"{name}, unsteered", "", *quality(ids)] for name, ids in unsteered.items()]
    rows.append(
        ['ours, "on"', interval(np.concatenate(list(obeyed.values()))), *quality(torch.cat(list(steered.values())))]
    )
    print_table(["samples", "steerability", "distinct bigrams", "GPT-2's perplexity"], rows)
    strengths = dict(zip(TOPICS, ours.bottleneck.strength.tolist(), strict=True))
    print_table(
        ["topic", "strength", "steerability", "the first three samples"],
        [
            [topic, f"{strengths[topic]:g}", f"{obeyed[topic].mean():.3f}", " ".join(map(repr, texts[topic][:3]))]
            for topic in TOPICS
        ],
    )


def main() -> None:
    options = parse_arguments(__doc__)
    train, held_out = load_splits(options.data, options.split)
    held_out = held_out.select(range(min(HELD_OUT_ROWS, len(held_out))))
    truth = np.array([TOPICS.index(label) for label in held_out["label"]])
    judge = Judge(options)
    print(f"{len(train)} training rows, {len(held_out)} {options.split} rows")
    print(f"The judge's accuracy on their openings: {interval(judge(list(held_out['text'])) == truth)}")
    for seed in options.seeds:
        plain, ours, trainer = train_both(options, train, seed)
        print(f"\nSeed {seed}")
        report_held_out(plain, ours, trainer.data_collator(trainer.recipe.prepare(held_out).to_list()), truth)
        set_seed(seed)
        report_steering(plain, ours, judge)


if __name__ == "__main__":
    main()

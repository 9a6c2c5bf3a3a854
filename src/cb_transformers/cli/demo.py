"""`cb-transformers demo`: both models from end to end, through the public interface."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoModel, AutoTokenizer, set_seed

import cb_transformers as cbt

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "distilbert/distilgpt2"
REVIEW = "The dumplings were tasty, but our waiter was rude and shouted at us."
PROMPT = "Yesterday we"


def run_demo(folder: Path) -> None:
    set_seed(0)
    with redirect_stdout(sys.stderr):  # where the Trainer prints its logs
        _train_classifier(folder / "classifier")
        _train_language_model(folder / "language-model")
    _show_decision(folder / "classifier")
    _show_steering(folder / "language-model")


def _train(model: Any, folder: Path, epochs: int, calibration_samples: int = 0, **trainer_kwargs: Any) -> None:
    args = cbt.CBTrainingArguments(
        str(folder),
        num_train_epochs=epochs,
        per_device_train_batch_size=8,
        save_strategy="no",
        logging_steps=0.25,
        calibration_samples=calibration_samples,
        disable_tqdm=False,
        dataloader_pin_memory=False,
    )
    trainer = cbt.CBTrainer(model, args, **trainer_kwargs)
    trainer.train()
    trainer.save_model()


def _train_classifier(folder: Path) -> None:
    concepts = cbt.ConceptSet.load(Path(__file__).with_name("demo_concepts.yaml"))
    print(f"Scoring restaurant reviews for {len(concepts)} concepts")
    reviews = cbt.score_concepts(cbt.load_demo_data("reviews"), concepts)
    print(f"Training a classifier on {ENCODER}")
    _train(
        cbt.CBLLMForSequenceClassification.from_backbone(ENCODER, concepts), folder, epochs=10, train_dataset=reviews
    )


def _train_language_model(folder: Path) -> None:
    topics = cbt.load_demo_data("topics")
    print(f"Training a language model on {DECODER}")
    model = cbt.CBLLMForCausalLM.from_backbone(DECODER, topics.unique("label"))
    _train(
        model,
        folder,
        epochs=4,
        calibration_samples=8,
        train_dataset=topics,
        peft_config=LoraConfig(r=16, lora_alpha=32),
    )


@torch.no_grad()
def _show_decision(folder: Path) -> None:
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    batch, names = tokenizer(REVIEW, return_tensors="pt"), model.config.concept_names

    def decide(intervene: dict[str, float] | None) -> list[str]:
        """Print the decision, and return the concepts from most for it to most against."""
        out = model(**batch, intervene=intervene)
        score, label = out.logits[0].softmax(-1).max(0)
        weight = model.bottleneck.head.weight
        contributions = (weight[label] - weight[1 - label]) * out.concepts[0]
        print(f"  Decision: {model.config.id2label[int(label)]} ({score:.0%})")
        for index in contributions.abs().argsort(descending=True)[:3]:
            activation, contribution = out.concepts[0, index], contributions[index]
            print(f"    {names[index]:<26} activation {activation:.2f}, adds {contribution:+.2f} to the log-odds")
        return [names[index] for index in contributions.argsort(descending=True)]

    print(f"\nReview: {REVIEW}")
    ranked = decide(None)
    intervention = {ranked[0]: 0.0, ranked[-1]: 1.0}
    print(f"\nWith intervene={intervention}")
    decide(intervention)


def _show_steering(folder: Path) -> None:
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    print(f"\nPrompt: {PROMPT}")
    for concept in model.config.concept_names:
        tokens = model.generate(
            **tokenizer(PROMPT, return_tensors="pt"), intervene=concept, do_sample=True, top_k=10, max_new_tokens=28
        )
        print(f"  {concept:<8} {' '.join(tokenizer.decode(tokens[0], skip_special_tokens=True).split())}")

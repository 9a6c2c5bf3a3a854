"""`cb-transformers demo`: both models from end to end, through the public interface."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from peft import LoraConfig
from transformers import AutoModel, AutoTokenizer, set_seed

import cb_transformers as cbt

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "distilbert/distilgpt2"
REVIEW = "The dumplings were tasty, but our waiter was rude and shouted at us."
CORRECTION = {"The staff were rude.": "off", "The staff were friendly.": "on"}
UNCOVERED_REVIEW = "Sadly there was nowhere to park."
PROMPT = "Yesterday we"


def run_demo(folder: Path) -> None:
    set_seed(0)
    with redirect_stdout(sys.stderr):  # where the Trainer prints its logs
        _train_classifier(folder / "classifier")
        _train_language_model(folder / "language-model")
    _show_decisions(folder / "classifier")
    _show_steering(folder / "language-model")


def _train_classifier(folder: Path) -> None:
    print(f"Training a classifier of restaurant reviews on {ENCODER}")
    concepts = Path(__file__).with_name("demo_concepts.yaml")
    cbt.train(cbt.load_demo_data("reviews"), folder, concepts=concepts, backbone=ENCODER)


def _train_language_model(folder: Path) -> None:
    topics = cbt.load_demo_data("topics")
    print(f"Training a language model on {DECODER}")
    model = cbt.CBLLMForCausalLM.from_backbone(DECODER, topics.unique("label"))
    args = cbt.CBTrainingArguments(
        str(folder),
        num_train_epochs=4,
        per_device_train_batch_size=8,
        save_strategy="no",
        logging_steps=0.25,
        calibration_samples=8,
        disable_tqdm=False,
        dataloader_pin_memory=False,
    )
    trainer = cbt.CBTrainer(model, args, train_dataset=topics, peft_config=LoraConfig(r=16, lora_alpha=32))
    trainer.train()
    trainer.save_model()


def _show_decisions(folder: Path) -> None:
    model = AutoModel.from_pretrained(folder)
    for title, text, intervene in (
        ("A decision with its reasons", REVIEW, None),
        ("The same review, with two concepts set by hand", REVIEW, CORRECTION),
        ("A review about something that no concept covers", UNCOVERED_REVIEW, None),
    ):
        print(f"\n{title}:\n{cbt.explain(model, text, intervene=intervene, words=False)}")


def _show_steering(folder: Path) -> None:
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    print(f"\nPrompt: {PROMPT}")
    for concept in model.config.concept_names:
        tokens = model.generate(
            **tokenizer(PROMPT, return_tensors="pt"), intervene=concept, do_sample=True, top_k=10, max_new_tokens=28
        )
        print(f"  {concept:<8} {' '.join(tokenizer.decode(tokens[0], skip_special_tokens=True).split())}")

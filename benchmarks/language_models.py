"""Training the language models that the benchmarks compare, all with the same LoRA on the same tokens."""

from argparse import ArgumentParser, Namespace
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM, set_seed

import cb_transformers as cbt

from .common import TRAIN_ROWS, data_parser, run_folder
from .plain import plain_language_model, train_quietly

EPOCHS = 1
LORA_RANK = 16
VALIDATION_ROWS = 400


def language_parser(description: str | None) -> ArgumentParser:
    parser = data_parser(description)
    parser.add_argument("--backbone", default="distilbert/distilgpt2")
    parser.add_argument("--rows", type=int, default=TRAIN_ROWS, help="the training rows")
    parser.add_argument("--samples", type=int, default=400, help="in each cell")
    parser.add_argument(
        "--recipe", choices=["default", "frozen"], default="default", help="frozen: on the plain model"
    )
    parser.add_argument("--context-size", type=int, help="of our model; 0 steers by constant weights alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reuse", action="store_true", help="measure the models of ours that the last run trained")
    return parser


class LanguageModels:
    """Each model is trained when first asked for, and comes as reloaded from disk."""

    def __init__(
        self,
        options: Namespace,
        name: str,
        train: Dataset,
        validation: Dataset,
        concepts: list[str],
        max_length: int,
        training: dict[str, Any] | None = None,
        **config: Any,
    ) -> None:
        self.options, self.train, self.validation = options, train, validation
        self.concepts, self.max_length, self.config = concepts, max_length, config
        self.training: dict[str, Any] = {"num_train_epochs": EPOCHS} | (training or {})
        settings = options.backbone, options.rows, options.seed, options.context_size
        self.folder = run_folder(options, "language", name, *settings)
        self._trainer = self._new_trainer("default")

    def _new_trainer(self, recipe: str) -> cbt.CBTrainer:
        set_seed(self.options.seed)
        config = self.config | {"recipe": recipe}
        if recipe == "default" and self.options.context_size is not None:
            config["context_size"] = self.options.context_size
        model = cbt.CBLLMForCausalLM.from_backbone(self.options.backbone, self.concepts, **config)
        args = cbt.CBTrainingArguments(
            str(self.folder / recipe),
            max_length=self.max_length,
            split_long_texts=False,
            save_strategy="no",
            seed=self.options.seed,
            **self.training,
        )
        lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK)
        return cbt.CBTrainer(model, args, train_dataset=self.train, eval_dataset=self.validation, peft_config=lora)

    def prepare(self, data: Dataset) -> Dataset:
        return self._trainer.recipe.prepare(data)

    def ours(self, recipe: str | None = None) -> Any:
        recipe = recipe or self.options.recipe
        is_trained = (self.folder / recipe / "config.json").exists()
        if not is_trained and recipe == "frozen":
            self._fit_frozen()
        elif not is_trained:
            train_quietly(trainer := self._new_trainer(recipe))
            trainer.save_model()
        return AutoModel.from_pretrained(self.folder / recipe)

    def _fit_frozen(self) -> None:
        """On the plain model, from the tokens that it trained on."""
        tokenizer = self._trainer.processing_class

        def cut(row: dict[str, Any]) -> dict[str, str]:
            return {
                "text": tokenizer.decode(tokenizer.encode(row["text"])[: self.max_length], skip_special_tokens=True)
            }

        tokenizer.save_pretrained(backbone := self.plain().name_or_path)
        settings = {"backbone": backbone, "concepts": self.concepts, "eval": self.validation.map(cut)}
        cbt.train(
            self.train.map(cut),
            self.folder / "frozen",
            task="generate",
            recipe="frozen",
            seed=self.options.seed,
            **settings,
        )

    def plain(self) -> Any:
        options, tokens = self.options, self._trainer.train_dataset.remove_columns("concept_labels")
        collator, epochs = self._trainer.data_collator, self.training["num_train_epochs"]
        folder = plain_language_model(
            options.cache, options.backbone, tokens, collator, LORA_RANK, epochs, options.seed
        )
        return AutoModelForCausalLM.from_pretrained(folder)

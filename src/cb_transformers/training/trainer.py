"""`CBTrainer`."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import broadcast
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState, set_seed

from ..models import CBLLMCausalLMConfig, CBLLMSequenceClassificationConfig, VIRALConfig
from .arguments import CBTrainingArguments
from .causal_lm_recipe import CausalLMRecipe, PublishedLanguageRecipe
from .classifier_recipe import ClassifierRecipe
from .peft_support import BOTTLENECK, merged, task_model, with_adapter
from .published_recipe import PublishedRecipe
from .recipe import Recipe
from .viral_recipe import PrintedRecipe, VIRALRecipe

RECIPES: dict[tuple[str, str], type[Recipe]] = {
    (CBLLMSequenceClassificationConfig.model_type, "default"): ClassifierRecipe,
    (CBLLMSequenceClassificationConfig.model_type, "published"): PublishedRecipe,
    (CBLLMCausalLMConfig.model_type, "default"): CausalLMRecipe,
    (CBLLMCausalLMConfig.model_type, "published"): PublishedLanguageRecipe,
    (VIRALConfig.model_type, "default"): VIRALRecipe,
    (VIRALConfig.model_type, "published"): PrintedRecipe,
}
TERM_WEIGHTS = {
    "concept": "concept_loss_weight",
    "detection": "detection_loss_weight",
    "entropy": "entropy_loss_weight",
    "elastic_net": "elastic_net_weight",
    "alignment": "alignment_loss_weight",
}


class CBTrainer(Trainer):
    """A `Trainer` for concept bottleneck models.

    It tokenises or embeds, collates, adds the loss terms that the model returns and logs each by name, gives the new
    layers their own learning rate, and runs the model's fits: a text classifier's sparse head, a language model's
    eraser and calibration, or an image classifier's gate offsets.

    Args:
        model: A model from `from_backbone` or `from_pretrained`.
        args: `CBTrainingArguments`. The trainer keeps a copy in `trainer.args`, with the defaults filled in.
        train_dataset: A `datasets.Dataset` of texts, chats, `input_ids` or pictures, with labels and concept labels.
        processing_class: The tokenizer or image processor; by default the model's. A tokenizer is changed as
            `set_processing_class` describes.
        peft_config: Train with this adapter, such as `LoraConfig(r=16)`. The bottleneck always trains in full.
        **kwargs: The other arguments of `Trainer`.
    """

    # Each term is divided by its count over all the batches of an update, as the task loss is.
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        args: CBTrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: Any = None,
        *,
        peft_config: PeftConfig | None = None,
        **kwargs: Any,
    ) -> None:
        config = getattr(model, "config", None)
        recipe_class = RECIPES.get((getattr(config, "model_type", ""), getattr(config, "recipe", "default")))
        if recipe_class is None:
            raise TypeError(f"`CBTrainer` needs a model made by `from_backbone`, got {type(model).__name__}.")
        if args is not None and not isinstance(args, CBTrainingArguments):
            raise TypeError(f"`args` must be `CBTrainingArguments`, got {type(args).__name__}.")
        args = CBTrainingArguments() if args is None else copy.copy(args)
        if args.fsdp or args.deepspeed:
            raise ValueError("`CBTrainer` does not support FSDP or DeepSpeed: its fits need whole weights. Use DDP.")
        uses_peft = peft_config is not None or isinstance(model, PeftModel)
        schedule = recipe_class.schedule(
            len(train_dataset) if isinstance(train_dataset, Dataset) else 0, args, uses_peft
        )
        defaults = {"label_names": ["labels"], **schedule, **recipe_class.defaults}
        for name, value in defaults.items():
            if getattr(args, name) is None:
                setattr(args, name, value)

        self.recipe = recipe_class(task_model(model), processing_class, args)
        if train_dataset is not None:
            train_dataset = self.recipe.prepare_training(train_dataset)
            self.recipe.check_concept_labels(train_dataset)
        if isinstance(eval_dataset, dict):
            eval_dataset = {name: self.recipe.prepare(data) for name, data in eval_dataset.items()}
        elif eval_dataset is not None:
            eval_dataset = self.recipe.prepare(eval_dataset)

        set_seed(args.seed)  # an adapter is drawn at random
        super().__init__(
            model=with_adapter(model, peft_config),
            args=args,
            data_collator=data_collator or self.recipe.collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=self.recipe.processing_class,
            **kwargs,
        )
        # First, so that other callbacks see the finished model at the end of training.
        self.callback_handler.callbacks.insert(0, _RecipeCallback(self))
        self._update_counts: dict[str, Tensor] = {}
        self._train_means, self._eval_means = _RunningMeans(), _RunningMeans()

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self.recipe.prepare(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        return super().get_test_dataloader(self.recipe.prepare(test_dataset, need_labels=False))

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Create the usual optimizer, and move the bottleneck to groups with their own learning rates."""
        if self.optimizer is not None:
            return self.optimizer
        optimizer = super().create_optimizer(model)
        rates = {}
        for name, parameter in (self.model if model is None else model).named_parameters():
            if BOTTLENECK in name:
                factor = next((f for layer, f in self.recipe.learning_rate_factors.items() if f".{layer}" in name), 1)
                rates[parameter] = factor * self.args.bottleneck_learning_rate
        for group in list(optimizer.param_groups):
            by_rate = defaultdict(list)
            for parameter in group["params"]:
                by_rate[rates.get(parameter)].append(parameter)
            group["params"] = by_rate.pop(None, [])
            for rate, parameters in by_rate.items():
                optimizer.add_param_group({**group, "params": parameters, "lr": rate})
        return optimizer

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches, num_items_in_batch = super().get_batch_samples(epoch_iterator, num_batches, device)
        counts = [self.recipe.term_counts(batch) for batch in batches]
        totals = torch.tensor([sum(each[name] for each in counts) for name in TERM_WEIGHTS], device=device).float()
        # The mean over processes, because their gradients are averaged.
        self._update_counts = dict(zip(TERM_WEIGHTS, self.accelerator.reduce(totals, "mean"), strict=True))
        return [self.recipe.training_inputs(batch, self.state.global_step) for batch in batches], num_items_in_batch

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The task loss plus each of the model's other terms times its weight."""
        counts = self.recipe.term_counts(inputs)
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, num_items_in_batch=num_items_in_batch)
        in_update = model.training and bool(self._update_counts)
        means = self._train_means if model.training else self._eval_means

        rows = counts["elastic_net"]
        share_of_rows = rows / self._update_counts["elastic_net"] if in_update else 1
        means.add("task", loss.mean() / share_of_rows, rows)
        for name, term in outputs.get("loss_terms", {}).items():
            share = counts[name] / self._update_counts[name].clamp(min=1e-9) if in_update else 1
            loss = loss + getattr(self.args, TERM_WEIGHTS[name]) * share * term
            means.add(name, term.mean(), counts[name])
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._train_means.take(self.accelerator.reduce))
        super().log(logs, start_time)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._eval_means = _RunningMeans()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = self._eval_means.take(self.accelerator.reduce)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save a model that `AutoModel` opens: merged after PEFT, with its tokenizer and code, and with no pickle."""
        if _internal_call and output_dir is not None:  # a checkpoint, for resuming
            return super().save_model(output_dir, _internal_call=True)
        if self.args.should_save:
            merged(self.model).save_pretrained(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


class _RecipeCallback(TrainerCallback):
    """Runs the recipe's fits. Every process fits on the same rows."""

    def __init__(self, trainer: CBTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: CBTrainingArguments, *_: Any, **__: Any) -> None:
        self.trainer.recipe.begin()

    def on_step_begin(self, args: CBTrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        recipe = self.trainer.recipe
        recipe.before_step(self.trainer.train_dataset, state.global_step, state.max_steps)
        if state.global_step == 0:
            # The first fit writes parameters, and DDP would never bring those back together if rounding differed.
            broadcast([parameter.data for parameter in recipe.model.bottleneck.parameters()])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        validation = self.trainer.eval_dataset
        if isinstance(validation, dict):
            validation = next(iter(validation.values()), None)
        self.trainer.recipe.finish(self.trainer.train_dataset, validation)


class _RunningMeans:
    """Weighted means of the loss terms, kept on the device until they are logged."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add(self, name: str, value: Tensor, count: Tensor) -> None:
        pair = torch.stack([value.detach().float(), torch.ones_like(value, dtype=torch.float32)]) * count
        self.sums[name] = self.sums.get(name, 0) + pair

    def take(self, sum_over_processes: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Return the means of the terms that had anything to average, and start afresh."""
        pairs = {name: sum_over_processes(pair).tolist() for name, pair in self.sums.items()}
        self.sums = {}
        return {f"{name}_loss": total / count for name, (total, count) in pairs.items() if count}

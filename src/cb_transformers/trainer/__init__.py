"""`CBTrainer`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from accelerate.utils import broadcast
from datasets import Dataset, IterableDataset
from huggingface_hub import HfApi
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import Trainer, TrainerCallback, TrainerState, set_seed
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..data.batches import LengthGroupedEpochs
from ..pretrained.card import CARD
from ..pretrained.sharing import ConceptModel, file_names, saving_with_card, upload_model
from ..tasks import task_class, task_model
from ..tasks.arguments import CBTrainingArguments
from ..tasks.base import BOTTLENECK
from .adapters import merged, with_adapter, write_adapter
from .checkpoints import choose_checkpoint, writing_checkpoint
from .losses import DivergenceWatch, RunningMeans
from .settings import place_model, settled_arguments
from .sharding import Sharding
from .streams import first_rows, prepare_stream, rows_to_fit

TERM_WEIGHTS = {
    "concept": "concept_loss_weight",
    "clause": "concept_loss_weight",
    "detection": "detection_loss_weight",
    "entropy": "entropy_loss_weight",
    "elastic_net": "elastic_net_weight",
    "alignment": "alignment_loss_weight",
}

Data: TypeAlias = Dataset | IterableDataset


class CBTrainer(Trainer):
    """A `Trainer` for concept bottleneck models.

    It tokenizes or embeds, collates, adds the loss terms that the model returns and logs each by name, gives the new
    layers their own learning rate, and runs the model's fits: a text classifier's sparse head, a language model's
    eraser and calibration, or an image classifier's gate offsets.

    Args:
        model: A model from `from_backbone` or `from_pretrained`.
        args: `CBTrainingArguments`. The trainer keeps a copy in `trainer.args`, with the defaults filled in.
        data_collator: As in `Trainer`; by default one that suits the model.
        train_dataset: A `datasets.Dataset` of texts, chats, `input_ids` or images, with labels and concept labels. Of
            an `IterableDataset`, the fits read the first 10,000 rows.
        eval_dataset: Validation rows, in the form of `train_dataset`.
        processing_class: The tokenizer or image processor; by default the model's. The model takes a copy of a
            tokenizer, as `set_processing_class` describes.
        peft_config: Train with this adapter, such as `LoraConfig(r=16)`. The bottleneck always trains in full.
        **kwargs: The other arguments of `Trainer`. A classifier's `compute_metrics` is by default this package's.

    Example:
        ```python
        trainer = cbt.CBTrainer(model, cbt.CBTrainingArguments("out"), train_dataset=rows)
        trainer.train()
        trainer.save_model()
        ```
    """

    # Each term is divided by its count over all the batches of an update, as the task loss is.
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: ConceptModel | PeftModel,
        args: CBTrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | dict[str, Data] | None = None,
        processing_class: Any = None,
        *,
        peft_config: PeftConfig | None = None,
        **kwargs: Any,
    ) -> None:
        if (kind := task_class(getattr(model, "config", None))) is None:
            raise TypeError(f"`CBTrainer` needs a model made by `from_backbone`, got {type(model).__name__}.")
        if not isinstance(inner := task_model(model), ConceptModel):
            raise TypeError("This model runs the code that was saved with it. Import the package, then load it again.")
        if inner.config.recipe not in kind.recipes:
            raise ValueError(f"The {inner.config.recipe} recipe needs no trainer. Pass it to `train` as `recipe`.")
        recipe_class, uses_peft = kind.recipes[inner.config.recipe], bool(peft_config or inner is not model)
        args = settled_arguments(args, inner, recipe_class, train_dataset, uses_peft)
        place_model(inner, args)

        self.recipe = recipe_class(kind(inner, processing_class), args)
        self.fit_rows: Dataset | None = None
        if isinstance(train_dataset, IterableDataset):
            self.fit_rows = rows_to_fit(train_dataset, self.recipe.prepare_and_check, args.label_column)
            train_dataset = prepare_stream(train_dataset, self.recipe.prepare_training)
        elif train_dataset is not None:
            train_dataset = self.fit_rows = self.recipe.prepare_and_check(train_dataset)
        if isinstance(eval_dataset, dict):
            eval_dataset = {name: self._prepare(data) for name, data in eval_dataset.items()}
        elif eval_dataset is not None:
            eval_dataset = self._prepare(eval_dataset)

        set_seed(args.seed)  # an adapter is drawn at random
        model = with_adapter(model, peft_config, self.recipe.new_modules)
        self.sharding = Sharding(model, args.device) if args.fsdp else None
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator or self.recipe.collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=inner.processing_class,
            **({"compute_metrics": self.recipe.compute_metrics} | kwargs),
        )
        if self.sharding:
            # The Trainer's mode for a model that is sharded already, in which it averages the bottleneck's gradients.
            self.is_distributed_loading_by_transformers = True
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        # First, so that other callbacks see the finished model at the end of training.
        self.callback_handler.callbacks.insert(0, _RecipeCallback(self))
        self._update_counts: dict[str, Tensor] = {}
        self._train_means, self._eval_means, self.divergence = RunningMeans(), RunningMeans(), DivergenceWatch()

    def _prepare(self, data: Data, need_labels: bool = True) -> Data:
        prepare = partial(self.recipe.prepare, need_labels=need_labels)
        return prepare_stream(data, prepare) if isinstance(data, IterableDataset) else prepare(data)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train, and then evaluate for the model card, since the final fits change the model after its last step."""
        self.divergence = DivergenceWatch()
        output = super().train(choose_checkpoint(resume_from_checkpoint, self.args.output_dir), *args, **kwargs)
        if self.eval_dataset is not None:
            self.evaluate()
        return output

    def _get_train_sampler(self, train_dataset: Dataset | None = None) -> Sampler | None:
        args, rows = self.args, self.train_dataset if train_dataset is None else train_dataset
        if args.train_sampling_strategy != "group_by_length":
            return super()._get_train_sampler(train_dataset)
        seed = args.seed if args.data_seed is None else args.data_seed
        return LengthGroupedEpochs(rows, self.get_total_train_batch_size(args), seed)

    def _get_eval_sampler(self, eval_dataset: Dataset) -> Sampler | None:
        """In order, or `predict` would return its rows grouped by length."""
        return None

    def get_eval_dataloader(self, eval_dataset: str | Data | None = None) -> DataLoader:
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            eval_dataset = self._prepare(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Data) -> DataLoader:
        return super().get_test_dataloader(self._prepare(test_dataset, need_labels=False))

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Create the usual optimizer, and move the bottleneck to groups with their own learning rates."""
        if self.sharding:  # only now, after any checkpoint has been loaded
            self.sharding.apply()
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
        if batches:
            counts = [self.recipe.term_counts(batch) for batch in batches]
            sums = (sum(each[name] for each in counts) for name in TERM_WEIGHTS)
            totals = torch.stack([torch.as_tensor(each).to(device, non_blocking=True) for each in sums]).float()
            # The mean over processes, because their gradients are averaged.
            self._update_counts = dict(zip(TERM_WEIGHTS, self.accelerator.reduce(totals, "mean"), strict=True))
            if "task" in counts[0] and num_items_in_batch is not None:  # the Trainer counts all labels but -100
                known = torch.stack([each["task"] for each in counts]).sum().to(device)
                num_items_in_batch = (
                    self.accelerator.reduce(known) if self.args.average_tokens_across_devices else known
                )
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
        if model.training and not return_outputs:
            inputs = inputs | self.recipe.training_settings
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, num_items_in_batch=num_items_in_batch)
        in_update, terms = model.training and bool(self._update_counts), outputs.get("loss_terms", {})
        means = self._train_means if model.training else self._eval_means
        if model.training:
            self.divergence.add({"task": loss, **terms}, self.state.global_step + 1)
            if loss.is_cpu:  # elsewhere a check would wait for the device, so it comes with the logs and saves
                self.divergence.check()

        rows = counts["elastic_net"]
        share_of_rows = rows / self._update_counts["elastic_net"] if in_update else 1
        means.add("task", loss.mean() / share_of_rows, rows)
        for name, term in terms.items():
            share = counts[name] / self._update_counts[name].clamp(min=1e-9) if in_update else 1
            loss = loss + getattr(self.args, TERM_WEIGHTS[name]) * share * term
            means.add(name, term.mean(), counts[name])
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            self.divergence.check()
        if "loss" in logs:
            logs.update(self._train_means.take(self.accelerator.reduce))
        super().log(logs, start_time)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        if self.sharding:
            self.sharding.apply()
        self._eval_means = RunningMeans()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        means = self._eval_means.take(self.accelerator.reduce)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in means.items()})
        if metric_key_prefix.startswith("eval"):
            metrics = {name.removeprefix(f"{metric_key_prefix}_"): value for name, value in output.metrics.items()}
            self.recipe.record(metrics, output.num_samples)
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save a model that `AutoModel` opens: merged after PEFT, with its tokenizer and code, and with no pickle."""
        if _internal_call and output_dir is not None:  # a checkpoint
            self.divergence.check()
            model = self.sharding.whole_model() if self.sharding else self.model
            if self.args.should_save:
                model.save_pretrained(output_dir)
        elif self.args.push_to_hub and not _internal_call:
            self._push(output_dir or self.args.output_dir, "Model save")
        else:
            self._save_final(output_dir or self.args.output_dir)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        tags: Sequence[str] = (),
    ) -> Any:
        """Save the model in `output_dir`, and publish its files, but nothing else that the folder holds."""
        return self._push(self.args.output_dir, commit_message, blocking, token, revision, private, tags)

    def _push(
        self,
        folder: str,
        message: str | None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        tags: Sequence[str] = (),
    ) -> Any:
        args: CBTrainingArguments = self.args
        self.callback_handler.on_push_begin(args, self.state, self.control)
        token, private = token or args.hub_token, args.hub_private_repo if private is None else private
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        names, card = self._save_final(folder, tags)
        if not self.is_world_process_zero():
            return None
        # The user's own card goes in the place of ours, but not a README that is about something else.
        if (kept := Path(folder, CARD).read_text("utf-8", "surrogateescape")).startswith("---"):
            card = kept
        api, revision = HfApi(token=token), revision or args.hub_revision
        commit = {"commit_message": message or "Upload model", "run_as_future": not blocking}
        return upload_model(api, Path(folder), names, card, self.hub_model_id, revision, private, **commit)

    def _save_final(self, folder: str, tags: Sequence[str] = ()) -> tuple[list[str], str]:
        """Return the names of the model's files, and its card."""
        model = self.sharding.whole_model() if self.sharding else self.model
        if not self.args.should_save:
            return [], ""
        with saving_with_card(folder) as stage:
            if self.args.save_adapter:
                write_adapter(model, self.recipe.peft_task_type, stage, folder, self.hub_model_id, tags)
            else:
                merged(model).write_files(stage, self.hub_model_id, tags=tags)
            return file_names(stage), (stage / CARD).read_text(encoding="utf-8")

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Each save writes the card, and the Trainer's own would replace it."""

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with writing_checkpoint(Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")):
            super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.sharding:
            return super()._save_optimizer_and_scheduler(output_dir)
        os.makedirs(output_dir, exist_ok=True)
        torch.save([self.optimizer.state_dict(), self.lr_scheduler.state_dict()], self._shard_file(output_dir))
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (self.sharding or any(Path(checkpoint).glob("optimizer_*_of_*.pt"))):
            return super()._load_optimizer_and_scheduler(checkpoint)
        if not (self.sharding and self._shard_file(checkpoint).exists()):
            raise ValueError(f"Resume from {checkpoint} with the `fsdp` and the number of processes that wrote it.")
        optimizer, scheduler = torch.load(self._shard_file(checkpoint), weights_only=True)
        self.optimizer.load_state_dict(optimizer)
        self.lr_scheduler.load_state_dict(scheduler)

    def _shard_file(self, checkpoint: str) -> Path:
        return Path(checkpoint, f"optimizer_{self.args.process_index}_of_{self.args.world_size}.pt")


class _RecipeCallback(TrainerCallback):
    """Runs the recipe's fits. Every process fits on the same rows."""

    def __init__(self, trainer: CBTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: CBTrainingArguments, *_: Any, **__: Any) -> None:
        self.trainer.recipe.begin()
        self.on_step_end()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # The model can tell only that its concept term had a gradient, and not what weight we gave it.
        self.trainer.recipe.model.config.concepts_supervised = self.trainer.recipe.supervises

    def on_step_begin(self, args: CBTrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        recipe = self.trainer.recipe
        self._run(partial(recipe.before_step, self.trainer.fit_rows, state.global_step, state.max_steps))
        if state.global_step == 0:
            # The first fit writes parameters, and DDP would never bring those back together if rounding differed.
            broadcast([parameter.data for parameter in recipe.model.bottleneck.parameters()])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        validation = self.trainer.eval_dataset
        if isinstance(validation, dict):
            validation = next(iter(validation.values()), None)
        if isinstance(validation, IterableDataset):
            validation = first_rows(validation)
        self._run(partial(self.trainer.recipe.finish, self.trainer.fit_rows, validation))

    def _run(self, fit: Callable[[], None]) -> None:
        if self.trainer.sharding:
            self.trainer.sharding.run(fit)
        else:
            fit()

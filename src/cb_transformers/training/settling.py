"""Checking `CBTrainingArguments` against the model, the data and the launch, and filling in their defaults."""

import copy
import os

from datasets import Dataset, IterableDataset

from .arguments import CBTrainingArguments
from .recipe import Recipe


def settled_arguments(
    args: CBTrainingArguments | None, recipe: type[Recipe], data: Dataset | IterableDataset | None, uses_peft: object
) -> CBTrainingArguments:
    """A checked copy, with the recipe's defaults filled in."""
    if args is not None and not isinstance(args, CBTrainingArguments):
        raise TypeError(f"`args` must be `CBTrainingArguments`, got {type(args).__name__}.")
    args = CBTrainingArguments() if args is None else copy.copy(args)
    if args.deepspeed or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        raise ValueError(
            "DeepSpeed and accelerate's own FSDP would shard the bottleneck, which the fits need whole. Launch as "
            "for DDP, and pass `fsdp=True`."
        )
    if args.fsdp:
        if args.world_size == 1 or args.load_best_model_at_end:
            raise ValueError("`fsdp` needs several processes, and cannot be combined with `load_best_model_at_end`.")
        if options := [key for key, value in args.fsdp_config.items() if value and key != "version"]:
            raise ValueError(f"`CBTrainer` shards in one way, and would ignore {options} in `fsdp_config`.")
        args.fsdp_plugin_args = None  # accelerate would shard the bottleneck too
    if args.save_adapter and not uses_peft:
        raise ValueError("`save_adapter` needs an adapter. Pass `peft_config`.")
    if isinstance(data, IterableDataset):
        if args.class_weights is not None:
            raise ValueError("`class_weights` are scaled over all the rows, so they cannot be used with a stream.")
        if args.accelerator_config.dispatch_batches is None:  # batches of different lengths cannot be joined
            args.accelerator_config = copy.copy(args.accelerator_config)
            args.accelerator_config.dispatch_batches = False
    schedule = recipe.schedule(len(data) if isinstance(data, Dataset) else 0, args, bool(uses_peft))
    for name, value in {"label_names": ["labels"], **schedule, **recipe.defaults}.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    return args

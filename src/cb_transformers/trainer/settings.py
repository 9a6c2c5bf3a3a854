"""Checking `CBTrainingArguments` against the model, the data and the launch, and filling in their defaults."""

import copy
import os

import torch
from accelerate import PartialState
from datasets import Dataset, IterableDataset

from ..pretrained.sharing import ConceptModel
from ..tasks.arguments import MODEL_ARGUMENTS, CBTrainingArguments
from ..tasks.base import Recipe


def settled_arguments(
    args: CBTrainingArguments | None,
    model: ConceptModel,
    recipe: type[Recipe],
    data: Dataset | IterableDataset | None,
    uses_peft: bool,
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
        args.train_sampling_strategy = args.train_sampling_strategy or "random"
    rows = len(data) if isinstance(data, Dataset) else 0
    schedule = {"train_sampling_strategy": "random"} | recipe.schedule(model, rows, args, uses_peft)
    foreign = [name for name in MODEL_ARGUMENTS if name not in recipe.own_arguments]
    # 0 turns off what this model lacks anyway.
    harmless = {name: (0, getattr(CBTrainingArguments, name), schedule.get(name)) for name in foreign}
    if unused := [name for name in harmless if getattr(args, name) not in harmless[name]]:
        raise ValueError(f"{type(model).__name__}, in the {model.config.recipe} recipe, has no use for {unused}.")
    for name, value in {"label_names": ["labels"], **schedule, **recipe.defaults}.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    return args


def place_model(model: ConceptModel, args: CBTrainingArguments) -> None:
    """Move the model to where it will train. The Trainer would do so only after the images were embedded."""
    if args.device_name is not None:
        named = torch.device(args.device_name)
        if named.type != args.device.type or named.index not in (None, args.device.index):
            raise ValueError(f"`device_name` is {named}, but the launcher gave this process {args.device}.")
        PartialState(cpu=args.use_cpu).device = args.device  # where the Trainer's accelerator puts the batches
        if args.device.index is not None:
            torch.accelerator.set_device_index(args.device)
    is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
    if args.place_model_on_device is not False and not is_placed:
        model.to(args.device)

"""FSDP2 for `CBTrainer`, the same on any device.

The backbone's layers are sharded. The bottleneck is small and its fits write into it, so each process keeps it whole.
"""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from ..tasks import task_model
from .adapters import sharing_weights


class Sharding:
    def __init__(self, model: Any, device: torch.device) -> None:
        inner = task_model(model)
        if getattr(inner, "is_quantized", False):
            raise ValueError("FSDP cannot shard a quantized model here. Use DDP.")
        self.model, self.device = model, device
        self._skeleton: Any = None

    def apply(self) -> None:
        """Shard the model in place, unless that is done."""
        if isinstance(self.model, FSDPModule):
            return
        model, inner = self.model, task_model(self.model)
        self._skeleton = sharing_weights(model, lambda weight: nn.Parameter(weight.to("meta"), weight.requires_grad))
        mesh = init_device_mesh(self.device.type, (torch.distributed.get_world_size(),))
        backbone = inner.base_model.backbone
        for layer in reversed(list(backbone.modules())):
            if type(layer).__name__ in (backbone._no_split_modules or ()):
                fully_shard(layer, mesh=mesh)
        whole = set(inner.bottleneck.to(self.device).parameters())
        fully_shard(model, mesh=mesh, reshard_after_forward=False, ignored_params=whole)
        # The fits call the model's parts directly, so they have to run as a forward pass of the whole would.
        model.run_fit = lambda fit: fit()
        register_fsdp_forward_method(model, "run_fit")

    def run(self, fit: Callable[[], None]) -> None:
        with torch.no_grad():
            self.model.run_fit(fit)

    def whole_model(self) -> Any:
        """An unsharded copy on the first process's CPU, and None in the others. All must call this."""
        if self._skeleton is None:
            return self.model
        state = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if torch.distributed.get_rank():
            return None
        inner = task_model(self.model)
        whole = copy.deepcopy(self._skeleton, {id(each): each for each in (inner.config, inner.processing_class)})
        # One at a time and in place, which keeps tied weights tied.
        for name, tensor in chain(whole.named_parameters(), whole.named_buffers()):
            if name in state:
                loaded: Any = state[name]
                is_weight = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(
                    tensor, nn.Parameter(loaded, tensor.requires_grad) if is_weight else loaded.clone()
                )
        return whole

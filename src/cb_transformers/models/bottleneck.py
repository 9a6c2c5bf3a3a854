"""Everything that is learned or fitted beside the backbone.

Each model keeps it all in one module, `cb_bottleneck`, as parameters and persistent buffers whose shapes the config
fixes, so that PEFT saves it whole. Buffers are written in place for the same reason, and are all floating-point
because the loader casts whatever it keeps in float32.
"""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_concepts import ConceptConfig
from .intervention import Intervention, build_rule

# The length of a typical standardised state. Fixing it lets one learning rate suit backbones of any width and scale.
STANDARD_NORM = 8.0


class Bottleneck(nn.Module):
    """What every model's bottleneck holds.

    Buffers:
        state_mean, state_std: The statistics that standardise a state, fitted before training and then fixed.
        fitted: 1 once they have been fitted.
        kept: 0 for each removed concept, and 1 for the others.
    """

    state_mean: Tensor
    state_std: Tensor
    fitted: Tensor
    kept: Tensor

    def __init__(self, config: ConceptConfig, exclusive: bool) -> None:
        super().__init__()
        if not config.num_concepts:
            raise ValueError("The config has no `concept_names`. Build a new model with `from_backbone`.")
        self.exclusive = exclusive
        assert config.state_size is not None
        self.register_buffer("state_mean", torch.empty(config.state_size))
        self.register_buffer("state_std", torch.empty(config.state_size))
        self.register_buffer("fitted", torch.empty(()))
        self.register_buffer("kept", torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        init.zeros_(self.state_mean)
        init.ones_(self.state_std)
        init.zeros_(self.fitted)
        init.ones_(self.kept)

    def switches(self) -> tuple[Tensor, Tensor]:
        """The `(2, concepts)` offsets and slopes of "on", and those of "off"."""
        zeros = torch.zeros_like(self.kept)
        return torch.stack([zeros + 1, zeros]), torch.stack([zeros, zeros])

    def rule(
        self, intervene: Intervention, batch_size: int, names: list[str], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if isinstance(intervene, Tensor) and intervene.shape in ((batch_size, 2, len(names)), (1, 2, len(names))):
            # It was checked when it was built. Another check would make each step of decoding wait for the device.
            rule = intervene.to(self.kept).expand(batch_size, -1, -1)
        else:
            settings = {"exclusive": self.exclusive, "switches": self.switches(), "kept": self.kept, "dtype": dtype}
            rule = build_rule(intervene, batch_size, names=names, **settings)  # type: ignore[arg-type]
        # A removed concept reads 0, so without an offset it stays there, whenever the rule was built.
        return torch.stack([rule[:, 0] * self.kept, rule[:, 1]], dim=1)

    def full_precision(self) -> AbstractContextManager[None]:
        device = self.kept.device.type
        return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()

    def standardise(self, states: Tensor) -> Tensor:
        return (states - self.state_mean) / self.state_std * (STANDARD_NORM / math.sqrt(states.shape[-1]))


class ConceptBottleneck(Bottleneck):
    """Reads concepts from the backbone's states with a linear layer."""

    def __init__(self, config: ConceptConfig, exclusive: bool) -> None:
        super().__init__(config, exclusive)
        self.reader = nn.Linear(len(self.state_mean), config.num_concepts)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.reader.weight, std=0.02)
        init.zeros_(self.reader.bias)

    def activate(self, logits: Tensor) -> Tensor:
        logits = logits.masked_fill(self.kept == 0, -math.inf)
        return logits.softmax(-1) if self.exclusive else logits.sigmoid()

"""Everything that is learned or fitted beside the backbone, and how `intervene=` acts on it.

Each model keeps it all in one module, `cb_bottleneck`, as parameters and persistent buffers whose shapes the config
fixes, so that PEFT saves it whole. Buffers are written in place for the same reason, and are all floating-point
because the loader casts whatever it keeps in float32.

Every form of `intervene=` becomes one tensor, the rule, of the shape `(batch, 2, concepts)`. It holds an offset and a
slope, and a concept that the model reads as `p` becomes `offset + slope * p`:

| request | offset | slope |
| --- | --- | --- |
| none | 0 | 1 |
| a number | the number | 0 |
| a classifier's "on" or "off" | 1 or 0 | 0 |
| a language model's "on" | strength | 1 - strength |
| its "off" | 0 | -strength |

The last two are pushes that fade, to 1 once the text shows the concept and to 0 once it does not. Being one
tensor, a rule is repeated by `generate` for beams and return sequences like any other input.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_concepts import ConceptConfig, concept_index

# The length of a typical standardized state. Fixing it lets one learning rate suit backbones of any width and scale.
STANDARD_NORM = 8.0
# A concept's logit where there is nothing to read. An infinite one would make the losses NaN.
UNREAD = -30.0

RowIntervention = Mapping[str, float | str]
Intervention = str | RowIntervention | Sequence[RowIntervention | None] | Tensor


class Bottleneck(nn.Module):
    """What every model's bottleneck holds.

    Buffers:
        state_mean, state_std: The statistics that standardize a state, fitted before training and then fixed.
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

    def standardize(self, states: Tensor) -> Tensor:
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


class Decision(NamedTuple):
    """The fields of a classifier's output that share these names."""

    logits: Tensor
    named: Tensor
    concepts: Tensor
    predicted_concepts: Tensor


class Naming(nn.Module):
    """Chooses between the concepts' head and a plain one, by the concepts alone.

    Buffers:
        certainty: The least activation of a named decision's strongest reason.
        margin: The least lead of a named decision, in logits. It is 0 until it is fitted, after training.
    """

    head: nn.Linear
    thresholds: Tensor | None
    certainty: Tensor
    margin: Tensor

    def choose(
        self, predicted: Tensor, concepts: Tensor, logits: Tensor, plain_logits: Tensor, is_edited: Tensor
    ) -> Decision:
        """The plain head would take no notice of a concept that `is_edited`: one that was removed or set."""
        named = is_edited.any(-1) | (self.leads(concepts, logits) >= self.margin)
        return Decision(torch.where(named[:, None], logits, plain_logits), named, concepts, predicted)

    def leads(self, concepts: Tensor, logits: Tensor) -> Tensor:
        """How far the head's `logits` are from another answer, or -1 where a label's strongest reason is not sure."""
        if self.thresholds is None:
            (best, runner_up), labels = (top := logits.topk(2)).values.unbind(1), top.indices[:, 0]
            return torch.where(self._is_sure(self.head.weight[labels], concepts), best - runner_up, -1)
        beyond = logits - self.thresholds.logit(eps=1e-7)
        has_reasons = (self._is_sure(self.head.weight, concepts[:, None]) | (beyond <= 0)).all(-1)
        return torch.where(has_reasons & (beyond > 0).any(-1), beyond.abs().amin(-1), -1)

    def _is_sure(self, weights: Tensor, concepts: Tensor) -> Tensor:
        parts, is_sure = (weights * concepts).clamp(min=0), concepts >= self.certainty
        return (parts * is_sure).amax(-1) > (parts * ~is_sure).amax(-1)


def or_set(is_removed: Tensor, rule: Tensor | None) -> Tensor:
    return is_removed if rule is None else is_removed | (rule[:, 0] != 0) | (rule[:, 1] != 1)


def apply_rule(concepts: Tensor, rule: Tensor | None) -> Tensor:
    """Intervene on `concepts`, of shape `(batch, concepts)` or `(batch, tokens, concepts)`."""
    if rule is None:
        return concepts
    offset, slope = (rule[:, :, None] if concepts.ndim == 3 else rule).to(concepts).unbind(1)
    return torch.addcmul(offset, slope, concepts)


def rule_from_values(values: Tensor) -> Tensor:
    """The rule that sets each concept to its entry in `(batch, concepts)` values, and leaves NaN entries alone."""
    untouched = values.isnan()
    return torch.stack([values.masked_fill(untouched, 0), untouched.to(values.dtype)], dim=1)


def build_rule(
    intervene: Intervention,
    batch_size: int,
    *,
    names: Sequence[str],
    exclusive: bool,
    switches: tuple[Tensor, Tensor],
    kept: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Check `intervene` and return its rule.

    Args:
        names: The model's concepts.
        exclusive: Whether turning a concept on sets the others to 0.
        switches: The `(2, concepts)` rule of "on", and that of "off".
        kept: 0 for each removed concept, and 1 for the others.
        dtype: The number format in which the model goes on to compute.
    """
    if isinstance(intervene, Tensor):
        if intervene.ndim != 2 or intervene.shape[0] not in (1, batch_size) or intervene.shape[1] != len(names):
            raise ValueError(
                f"An `intervene` tensor must have the shape (batch, concepts) = ({batch_size}, {len(names)}), "
                f"got {tuple(intervene.shape)}."
            )
        rule = rule_from_values(intervene.to(kept))
    else:
        parsed = [_parse_row(row, names, exclusive) for row in _rows(intervene, batch_size)]
        rule = rule_from_values(torch.tensor([values for values, _ in parsed]).to(kept))
        switched = torch.tensor([switched for _, switched in parsed], device=kept.device)[:, None]
        rule = torch.where(switched > 0, switches[0], torch.where(switched < 0, switches[1], rule))
    if not torch.compiler.is_compiling():
        _check_values(rule[:, 0], names, kept, dtype)
    return rule.expand(batch_size, -1, -1)


def _rows(intervene: Intervention, batch_size: int) -> list[RowIntervention]:
    if isinstance(intervene, str):
        return [{intervene: "on"}]
    if isinstance(intervene, Mapping):
        return [intervene]
    if not isinstance(intervene, Sequence):
        raise TypeError(
            "`intervene` must be a concept's name, a mapping from names to values, a list with a mapping or None "
            f"per row, or a torch tensor; got {type(intervene).__name__}."
        )
    rows = []
    for row in intervene:
        if isinstance(row, str):
            raise ValueError(
                "A list of names in `intervene` is ambiguous. To turn several concepts on in every row, pass "
                f"{{{row!r}: 'on', ...}}; to give each row its own, pass [{{{row!r}: 'on'}}, ...]."
            )
        if row is not None and not isinstance(row, Mapping):
            raise TypeError(f"Each row of `intervene` must be a mapping or None, got {row!r}.")
        rows.append(row or {})
    if len(rows) != batch_size:
        raise ValueError(f"`intervene` lists {len(rows)} rows, but the batch has {batch_size}.")
    return rows


def _parse_row(row: RowIntervention, names: Sequence[str], exclusive: bool) -> tuple[list[float], list[int]]:
    """Return each concept's fixed value (NaN for none), and 1 where it is turned on, -1 where off, else 0."""
    values, switched = [math.nan] * len(names), [0] * len(names)
    for name, value in row.items():
        index = concept_index(name, names)
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, str) and value.lower() in ("on", "off"):
            switched[index] = 1 if value.lower() == "on" else -1
        elif isinstance(value, Real) and value == value:
            values[index] = float(value) if abs(value) < 1e300 else math.inf  # a larger integer has no float
        else:
            raise ValueError(f"The value for the concept {name!r} must be a number, 'on' or 'off', got {value!r}.")
    if exclusive and 1 in switched:
        values = [0.0 if math.isnan(value) else value for value in values]
    return values, switched


def _check_values(offset: Tensor, names: Sequence[str], kept: Tensor, dtype: torch.dtype) -> None:
    # Half of the format's exponent is left for the weights by which a value is multiplied.
    largest = math.sqrt(torch.finfo(dtype).max)
    if too_large := (offset.abs() > largest).any(0).nonzero().tolist():
        raise ValueError(
            f"The value for the concept {names[too_large[0][0]]!r} must be finite and within ±{largest:.3g}, or the "
            "logits could overflow."
        )
    if removed := ((offset != 0).any(0) & (kept == 0)).nonzero().tolist():
        raise ValueError(
            f"The concept {names[removed[0][0]]!r} was removed. Call `restore_concepts()` before turning it on."
        )

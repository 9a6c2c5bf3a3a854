"""The backbone's learning rate, from its size."""

import math

from torch import nn
from transformers import PreTrainedModel

HIGHEST, LOWEST = 1e-4, 1e-5
PEFT_FACTOR = 10
# The size up to which the highest rate holds, and the power by which it then falls. The first curve runs from
# MiniLM-L6 through BERT's and RoBERTa's usual 2e-5 and 1e-5; the second from SmolLM2-135M to 2e-5 at 7B.
CLASSIFIER_CURVE, LANGUAGE_CURVE = (11e6, 0.75), (110e6, 0.4)


def default_learning_rate(model: PreTrainedModel, uses_peft: bool) -> float:
    layers = (module for module in model.base_model.backbone.modules() if not isinstance(module, nn.Embedding))
    # A 4-bit weight is packed, and keeps its true shape aside.
    weights = (getattr(each, "quant_state", each) for layer in layers for each in layer.parameters(recurse=False))
    size = sum(math.prod(weight.shape) for weight in weights)
    small, power = LANGUAGE_CURVE if model.can_generate() else CLASSIFIER_CURVE
    rate = max(LOWEST, HIGHEST * min(1, small / size) ** power)
    return float(f"{rate * (PEFT_FACTOR if uses_peft else 1):.0e}")

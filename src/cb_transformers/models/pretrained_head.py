"""Giving the logits that a backbone's own task class would, and checking that we do."""

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from .backbone import UnsupportedBackboneError, evaluating, trial_run


def rescale_like_backbone(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """What some families do after their head. TRL does it too, which is why it is not in the base model."""
    for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if (factor := getattr(config, name, None)) is not None:
            logits = logits * factor
    if (divisor := getattr(config, "logits_scaling", None)) is not None:
        logits = logits / divisor
    if (cap := getattr(config, "final_logit_softcapping", None)) is not None:
        logits = torch.tanh(logits / cap) * cap
    return logits


def check_same_predictions(model: PreTrainedModel, stock: PreTrainedModel) -> None:
    def same(ours: Tensor, theirs: Tensor) -> bool:
        tolerance = max(1e-4, 4 * torch.finfo(stock.dtype).eps) * float(theirs.abs().max())
        return ours.shape == theirs.shape and float((ours.to(theirs) - theirs).abs().max()) <= tolerance

    with trial_run(stock) as input_ids, evaluating(model):
        logits = model(input_ids, use_cache=False).logits
        if not same(logits, stock(input_ids, return_dict=True).logits):
            raise UnsupportedBackboneError(stock.config, "its head does more than project the last hidden state")
        if not same(logits[0, :-1], logits[1, :-1]):
            raise UnsupportedBackboneError(stock.config, "it is not causal: its predictions depend on later tokens")

        settings = GenerationConfig(
            max_new_tokens=2,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ours, theirs = (
            each.generate(input_ids, settings, attention_mask=torch.ones_like(input_ids)).logits[-1]
            for each in (model, stock)
        )
        if not same(ours, theirs):
            raise UnsupportedBackboneError(stock.config, "it needs generation code of its own")

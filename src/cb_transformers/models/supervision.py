"""Keeping `config.concepts_supervised` true to how the concepts were last trained, by whatever trainer."""

import torch
from torch import Tensor
from transformers import PreTrainedModel


def watch_supervision(model: PreTrainedModel, readings: Tensor, concept_term: Tensor | None) -> None:
    """If a gradient reaches `readings`, record whether `concept_term` had a part in it.

    A forward pass alone proves nothing: the stock Trainer is handed the term, and leaves it out of its loss.
    """
    if not (model.training and readings.requires_grad):
        return
    config = model.config
    if torch.compiler.is_compiling():  # a graph's hooks cannot write to the config
        config.concepts_supervised = False
        return
    gradients: list[bool] = []

    def record(gradient: Tensor | None) -> None:
        if gradient is not None:  # DDP sends None to the outputs that a loss did not use
            config.concepts_supervised = any(gradients)

    if concept_term is not None:
        concept_term.register_hook(lambda gradient: gradients.append(gradient is not None))
    readings.register_hook(record)

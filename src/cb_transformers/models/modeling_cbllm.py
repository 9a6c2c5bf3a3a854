"""What the two CB-LLM models share: a backbone of text, and its tokenizer."""

import copy
import os
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from .configuration_cbllm import CBLLMConfig
from .modeling_concepts import ConceptPreTrainedModel, ConceptTaskModel
from .tokenization import enable_padding, find_tokenizer


class CBLLMPreTrainedModel(ConceptPreTrainedModel):
    config: CBLLMConfig
    _no_split_modules = [
        "ClassifierBottleneck",
        "PublishedBottleneck",
        "CausalLMBottleneck",
        "PublishedLanguageBottleneck",
    ]

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.backbone.set_input_embeddings(value)


class CBLLMTaskModel(CBLLMPreTrainedModel, ConceptTaskModel):
    def set_processing_class(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Carry a copy of `tokenizer`, which can pad, as `processing_class`, and save it with this model."""
        if tokenizer is not self.processing_class:
            tokenizer = copy.deepcopy(tokenizer)
        if tokenizer is not None:
            enable_padding(tokenizer, self.config)
        self.processing_class = tokenizer

    def _find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
        return find_tokenizer(source, self.config.text_config, loader_kwargs)

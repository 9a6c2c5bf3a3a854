"""What the two CB-LLM models share: building, loading, saving and removing concepts."""

import copy
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .backbone import UnsupportedBackboneError, require_quantization_extra
from .bottleneck import ConceptBottleneck
from .concept import Concept, concept_index, config_fields
from .configuration_cbllm import CBLLMConfig
from .intervention import Intervention
from .tokenization import enable_padding, find_tokenizer

# PEFT and the Trainer read these on the outermost model.
LOADER_STATE = (
    "hf_device_map",
    "hf_quantizer",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_quantized",
    "quantization_method",
)
PUSH_KEYWORDS = ("commit_message", "create_pr", "max_shard_size", "private", "token")


class CBLLMPreTrainedModel(PreTrainedModel):
    config: CBLLMConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True
    _no_split_modules = ["ClassifierBottleneck", "PublishedBottleneck", "CausalLMBottleneck"]
    # The first keeps the bottleneck from being quantised, the second from being loaded in bfloat16.
    _keep_in_fp32_modules = [".*cb_bottleneck"]
    _keep_in_fp32_modules_strict = ["cb_bottleneck"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ConceptBottleneck):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.backbone.set_input_embeddings(value)

    @property
    def bottleneck(self) -> Any:
        """The module that holds everything learned or fitted beside the backbone."""
        return self.base_model.cb_bottleneck

    def _rule(self, intervene: Intervention | None, batch_size: int) -> Tensor | None:
        return None if intervene is None else self.bottleneck.rule(intervene, batch_size, self.config.concept_names)


class CBLLMTaskModel(CBLLMPreTrainedModel):
    """A model that users build, load and save. It carries its tokenizer, so that a save is complete."""

    processing_class: PreTrainedTokenizerBase | None = None

    def set_processing_class(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Save `tokenizer` with this model from now on. It is changed in place so that it can pad."""
        if tokenizer is not None:
            enable_padding(tokenizer, self.config)
        self.processing_class = tokenizer

    @property
    def removed_concepts(self) -> list[str]:
        kept = self.bottleneck.kept.tolist()
        return [name for name, is_kept in zip(self.config.concept_names, kept, strict=True) if not is_kept]

    def remove_concepts(self, names: str | Iterable[str]) -> None:
        """Hold these concepts at 0 from now on. The removal is saved with the model."""
        kept = self.bottleneck.kept.clone()
        kept[self._concept_indices(names)] = 0
        if not kept.any():
            raise ValueError("That would remove every concept. At least one must stay.")
        self.bottleneck.kept.copy_(kept)

    def restore_concepts(self, names: str | Iterable[str] | None = None) -> None:
        """Undo the removal of these concepts, or of all."""
        self.bottleneck.kept[self._concept_indices(self.config.concept_names if names is None else names)] = 1

    def _concept_indices(self, names: str | Iterable[str]) -> list[int]:
        return [
            concept_index(name, self.config.concept_names) for name in ([names] if isinstance(names, str) else names)
        ]

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load a saved model with its tokenizer. A checkpoint that lacks tensors is refused."""
        require_quantization_extra(kwargs.get("quantization_config"))
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise ValueError(
                f"The checkpoint {str(pretrained_model_name_or_path)!r} lacks {len(missing)} of the model's tensors, "
                f"such as {missing[0]!r}. If it is a plain model, build on it with `from_backbone`."
            )
        model.processing_class = find_tokenizer(pretrained_model_name_or_path, model.config.text_config, kwargs)
        return (model, info) if wants_info else model

    def save_pretrained(
        self, save_directory: str | os.PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Write the weights, the config, the tokenizer and the model's code."""
        if not isinstance(self.bottleneck, ConceptBottleneck) and not self._hf_peft_config_loaded:
            raise ValueError(
                "This model has PEFT layers inside it, and a plain save of them would not load. "
                "Use `trainer.save_model()`, or call `merge_and_unload()` on the PEFT model and save the result."
            )
        if os.path.isfile(save_directory):
            raise NotADirectoryError(f"Cannot save the model in {str(save_directory)!r}: it is a file.")
        # transformers maps only the task's Auto class, and `AutoModel` should give the task model too.
        reference = f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}"
        self.config.auto_map = {"AutoModel": reference, self.task_auto_class: reference}
        if self.processing_class is not None and is_main_process:
            self._tokenizer_to_save(self.processing_class).save_pretrained(save_directory)
        # The parent would push only the files that it writes itself, which leaves out the tokenizer.
        pushing = kwargs.pop("push_to_hub", False)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if pushing and is_main_process:
            repo_id = kwargs.get("repo_id", os.path.basename(os.path.abspath(save_directory)))
            self.push_to_hub(repo_id, **{name: kwargs[name] for name in PUSH_KEYWORDS if name in kwargs})

    def _tokenizer_to_save(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        return tokenizer

    @classmethod
    def _split_keywords(cls, concepts: list[Concept], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort `from_backbone`'s arguments into the config's and the backbone loader's."""
        inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)} - {"problem_type"}
        ours = {field.name for field in dataclasses.fields(cls.config_class)} - inherited
        config_kwargs = config_fields(concepts) | {key: value for key, value in kwargs.items() if key in ours}
        return config_kwargs, {key: value for key, value in kwargs.items() if key not in ours}

    @classmethod
    def _around(cls, stock: PreTrainedModel, backbone: PreTrainedModel, config_kwargs: dict[str, Any]) -> Self:
        """Build a model around `backbone`, the text model of `stock`."""
        config = cls.config_class(text_config=copy.deepcopy(backbone.config), **config_kwargs)
        # Build as a reload will, but without memory, and so that no initialisation can touch the pretrained weights.
        try:
            with torch.device("meta"):
                model = cls(config)
        except ValueError as error:
            raise UnsupportedBackboneError(stock.config, "`AutoModel` cannot rebuild it from its config") from error
        rebuilt = model.base_model.backbone
        if type(rebuilt) is not type(backbone) or not rebuilt.state_dict().keys() <= backbone.state_dict().keys():
            raise UnsupportedBackboneError(stock.config, "`AutoModel` rebuilds another model from its config")

        model.base_model.backbone, config.text_config, config.dtype = backbone, backbone.config, backbone.dtype
        model.bottleneck.to_empty(device=_output_device(backbone)).float().reset_parameters()
        for name in LOADER_STATE:
            if hasattr(stock, name):
                setattr(model, name, getattr(stock, name))
        if hasattr(stock.config, "quantization_config"):
            config.quantization_config = stock.config.quantization_config
        return model.train(stock.training)


def _output_device(backbone: PreTrainedModel) -> torch.device:
    devices = [parameter.device for parameter in backbone.parameters() if not parameter.is_meta]
    return devices[-1] if devices else torch.device("cpu")

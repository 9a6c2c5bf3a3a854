"""What all the models share: building, loading, saving and removing concepts."""

import copy
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from .backbone import UnsupportedBackboneError, require_quantization_extra
from .bottleneck import Bottleneck
from .concept import Concept, concept_index, config_fields
from .configuration_concepts import ConceptConfig
from .intervention import Intervention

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


class ConceptPreTrainedModel(PreTrainedModel):
    config: ConceptConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True
    # The first keeps the bottleneck from being quantised, the second from being loaded in bfloat16.
    _keep_in_fp32_modules = [".*cb_bottleneck"]
    _keep_in_fp32_modules_strict = ["cb_bottleneck"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Bottleneck):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    @property
    def bottleneck(self) -> Any:
        """The module that holds everything learned or fitted beside the backbone."""
        return self.base_model.cb_bottleneck

    def _rule(self, intervene: Intervention | None, batch_size: int) -> Tensor | None:
        return None if intervene is None else self.bottleneck.rule(intervene, batch_size, self.config.concept_names)


class ConceptTaskModel(ConceptPreTrainedModel):
    """A model that users build, load and save. It carries its tokenizer or image processor, so a save is complete."""

    processing_class: Any = None

    def _find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
        """The one in a folder or Hub repository, or None if it holds none."""
        raise NotImplementedError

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
        """Load a saved model with its tokenizer or image processor. A checkpoint that lacks tensors is refused."""
        require_quantization_extra(kwargs.get("quantization_config"))
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(pretrained_model_name_or_path, *args, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise ValueError(
                f"The checkpoint {str(pretrained_model_name_or_path)!r} lacks {len(missing)} of the model's tensors, "
                f"such as {missing[0]!r}. If it is a plain model, build on it with `from_backbone`."
            )
        model.processing_class = model._find_processor(pretrained_model_name_or_path, kwargs)
        return (model, info) if wants_info else model

    def save_pretrained(
        self, save_directory: str | os.PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Write the weights, the config, the tokenizer or image processor, and the model's code."""
        if not isinstance(self.bottleneck, Bottleneck) and not self._hf_peft_config_loaded:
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
            self._processor_to_save(self.processing_class).save_pretrained(save_directory)
        # The parent would push only the files that it writes itself, which leaves out the processor.
        pushing = kwargs.pop("push_to_hub", False)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if pushing and is_main_process:
            repo_id = kwargs.get("repo_id", os.path.basename(os.path.abspath(save_directory)))
            self.push_to_hub(repo_id, **{name: kwargs[name] for name in PUSH_KEYWORDS if name in kwargs})

    def _processor_to_save(self, processor: Any) -> Any:
        return processor

    @classmethod
    def _split_keywords(cls, concepts: list[Concept], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort `from_backbone`'s arguments into the config's and the backbone loader's."""
        inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)} - {"problem_type"}
        ours = {field.name for field in dataclasses.fields(cls.config_class)} - inherited
        config_kwargs = config_fields(concepts) | {key: value for key, value in kwargs.items() if key in ours}
        return config_kwargs, {key: value for key, value in kwargs.items() if key not in ours}

    @classmethod
    def _around(cls, stock: PreTrainedModel, backbone: PreTrainedModel, config_kwargs: dict[str, Any]) -> Self:
        """Build a model around `backbone`, the text or vision model of `stock`."""
        key = cls.config_class.backbone_key
        config = cls.config_class(**{key: copy.deepcopy(backbone.config)}, **config_kwargs)
        # Build as a reload will, but without memory, and so that no initialisation can touch the pretrained weights.
        try:
            with torch.device("meta"):
                model = cls(config)
        except ValueError as error:
            raise UnsupportedBackboneError(stock.config, "`AutoModel` cannot rebuild it from its config") from error
        rebuilt = model.base_model.backbone
        if type(rebuilt) is not type(backbone) or not rebuilt.state_dict().keys() <= backbone.state_dict().keys():
            raise UnsupportedBackboneError(stock.config, "`AutoModel` rebuilds another model from its config")

        model.base_model.backbone, config.dtype = backbone, backbone.dtype
        setattr(config, key, backbone.config)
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

"""What the models share: loading, saving, removing concepts, and refusing what transformers would ignore."""

import copy
import inspect
import os
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import TransformersKwargs

from .bottleneck import Bottleneck, Intervention
from .checkpoints import (
    CONFIGS,
    check_tensors,
    drop_local_paths,
    find_tokenizer,
    finish_save,
    hub_keywords,
    keep_in_memory,
    keep_unpacked,
    naming_damage,
    require_quantization_extra,
    staged_save,
)
from .configuration_concepts import CBLLMConfig, ConceptConfig, concept_index

PUSH_KEYWORDS = {"commit_message", "commit_description", "create_pr", "private", "revision", "tags", "token"}
# PEFT and the Trainer read these on the outermost model.
LOADER_STATE = (
    "hf_device_map",
    "hf_quantizer",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_quantized",
    "quantization_method",
)


def named_parameters(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))


SAVE_KEYWORDS = named_parameters(PreTrainedModel.save_pretrained) | {"safe_serialization"}


def backbone_keywords(backbone: PreTrainedModel) -> frozenset[str]:
    """What `forward` may pass on to `backbone`."""
    common = {*TransformersKwargs.__optional_keys__, "use_cache", "token_type_ids"}
    return named_parameters(backbone.forward) | common


def refuse_unknown(caller: str, given: Iterable[str], known: Collection[str], hints: Iterable[str] = ()) -> None:
    """`hints` are the caller's own parameters, which a wrong keyword may have been meant for."""
    if unknown := [name for name in given if name not in known]:
        close = get_close_matches(unknown[0], [*known, *hints], n=1, cutoff=0.75)
        hint = f" Did you mean `{close[0]}`?" if close else ""
        raise TypeError(f"`{caller}` does not take `{unknown[0]}`.{hint}")


def check_save_keywords(caller: str, kwargs: dict[str, Any]) -> None:
    refuse_unknown(caller, kwargs, SAVE_KEYWORDS, ("repo_id", "card_examples", "private"))
    if kwargs.get("safe_serialization") is False:
        raise ValueError("These models are saved as safetensors only, since a pickle can run code.")


class ConceptPreTrainedModel(PreTrainedModel):
    config: ConceptConfig
    logits_in_float32 = True
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True
    # The first keeps the bottleneck from being quantized, the second from being loaded in bfloat16.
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

    @property
    def device(self) -> torch.device:
        """Where inputs go, also when `device_map` has put the first weights on disk."""
        device = super().device
        return self.bottleneck.kept.device if device.type == "meta" else device

    def _rule(self, intervene: Intervention | None, batch_size: int) -> Tensor | None:
        if intervene is None:
            return None
        dtype = torch.float32 if self.logits_in_float32 else self.get_input_embeddings().weight.dtype
        return self.bottleneck.rule(intervene, batch_size, self.config.concept_names, dtype)


class ConceptTaskModel(ConceptPreTrainedModel):
    """A model that users build, load and save. It carries its tokenizer or image processor, so a save is complete."""

    # The name of the class in the saved code, and of the Auto class for its task.
    architecture: str
    task_auto_class: str
    processing_class: Any = None

    def find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
        """The one in a folder or Hub repository, or None if it holds none."""
        raise NotImplementedError

    @property
    def removed_concepts(self) -> list[str]:
        kept = self.bottleneck.kept.tolist()
        return [name for name, is_kept in zip(self.config.concept_names, kept, strict=True) if not is_kept]

    def encode_intervention(self, intervene: Intervention | None, batch_size: int = 1) -> Tensor:
        """`intervene` as one tensor, which `intervene=` also takes. A compiled `forward` is not traced again for a new
        tensor, as it would be for a new mapping. It is checked here and not again, so no call waits for a GPU. A
        concept that is removed later stays at 0.

        Args:
            intervene: As in `forward`.
            batch_size: The number of rows that it is for.

        Returns:
            A `(batch, 2, concepts)` tensor.
        """
        return self._rule({} if intervene is None else intervene, batch_size).contiguous()  # type: ignore[union-attr]

    def remove_concepts(self, names: str | Iterable[str]) -> None:
        """Hold these concepts at 0 from now on. The removal is saved with the model.

        Args:
            names: A concept's name, or several.

        Example:
            ```python
            model.remove_concepts("The text is long.")
            ```
        """
        kept = self.bottleneck.kept.clone()
        kept[self._concept_indices(names)] = 0
        if not kept.any():
            raise ValueError("That would remove every concept. At least one must stay.")
        self.bottleneck.kept.copy_(kept)

    def restore_concepts(self, names: str | Iterable[str] | None = None) -> None:
        """Undo the removal of concepts.

        Args:
            names: A concept's name, or several; by default all.
        """
        self.bottleneck.kept[self._concept_indices(self.config.concept_names if names is None else names)] = 1

    def _concept_indices(self, names: str | Iterable[str]) -> list[int]:
        self.check_bottleneck()
        return [
            concept_index(name, self.config.concept_names) for name in ([names] if isinstance(names, str) else names)
        ]

    def check_bottleneck(self) -> None:
        """Refuse an adapter with which the bottleneck's own tensors are not the ones that count, or not saved."""
        if hasattr(self, "peft_config") and isinstance(self.bottleneck, Bottleneck):
            raise ValueError(
                "This model has an adapter that does not hold its bottleneck whole, so edits would be lost and "
                "explanations could be wrong. Merge the adapter, or make it with `modules_to_save=['cb_bottleneck']`."
            )

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load a saved model with its tokenizer or image processor. It reads safetensors only, and never a pickle.

        A checkpoint with missing or damaged tensors is refused.
        """
        source = pretrained_model_name_or_path
        require_quantization_extra(kwargs.get("quantization_config"))
        if kwargs.pop("use_safetensors", None) is False:
            raise ValueError("These models load from safetensors only, since a pickle can run code.")
        if source is not None and finish_save(os.path.join(source, kwargs.get("subfolder") or "")):
            kwargs.pop("config", None)  # `AutoModel` may have read it from the model before
        if source is not None and all(Path(source, name).exists() for name in (*CONFIGS, "adapter_model.safetensors")):
            raise ValueError(
                f"{source} is an adapter, which the package cb-transformers checks against its base. Import that, or "
                "load the base and then use `PeftModel.from_pretrained`."
            )
        wants_info = kwargs.pop("output_loading_info", False)
        kwargs |= {"output_loading_info": True, "use_safetensors": True, "ignore_mismatched_sizes": True}
        with naming_damage(source):
            model, info = cls.load_weights(source, *args, **kwargs)
        keep_in_memory(model.bottleneck)
        keep_unpacked(model)
        check_tensors(model, info, source)
        model.processing_class = model.find_processor(source, hub_keywords(kwargs))
        return (model, info) if wants_info else model

    @classmethod
    def load_weights(cls, source: Any, *args: Any, **kwargs: Any) -> tuple[Self, dict[str, Any]]:
        return super().from_pretrained(source, *args, **kwargs)

    @classmethod
    def around(cls, stock: PreTrainedModel, backbone: PreTrainedModel, fields: dict[str, Any]) -> Self:
        """A new bottleneck on `backbone`, the text or vision model of `stock`. `fields` are the config's."""
        key = cls.config_class.backbone_key
        config = cls.config_class(**{key: backbone.config}, **fields)
        # Build without memory, and so that no initialization can touch the pretrained weights.
        with torch.device("meta"):
            model = cls(config)
        model.base_model.backbone, config.dtype = backbone, backbone.dtype
        setattr(config, key, backbone.config)
        devices = [parameter.device for parameter in backbone.parameters() if not parameter.is_meta]
        model.bottleneck.to_empty(device=devices[-1] if devices else "cpu").float().reset_parameters()
        for name in LOADER_STATE:
            if hasattr(stock, name):
                setattr(model, name, getattr(stock, name))
        if hasattr(stock.config, "quantization_config"):
            config.quantization_config = stock.config.quantization_config
        return model.train(stock.training)

    def save_pretrained(self, save_directory: str | os.PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        """Write the weights, the config, the code, and the tokenizer or image processor.

        An interrupted save leaves the folder's old model whole.
        """
        repo_id = kwargs.pop("repo_id", None) or os.path.basename(os.path.abspath(save_directory))
        pushes, pushing = (
            kwargs.pop("push_to_hub", False),
            {name: kwargs.pop(name) for name in PUSH_KEYWORDS & kwargs.keys()},
        )
        check_save_keywords("save_pretrained", kwargs)
        if self.should_save_on_this_rank(is_main_process):
            with staged_save(save_directory) as stage:
                self.write_weights(stage, **kwargs)
                self.write_processor(stage)
            if pushes:
                self.push_to_hub(repo_id, **pushing)

    def write_weights(self, folder: Path, **kwargs: Any) -> None:
        self.check_bottleneck()
        # The config copies the file that it shares with its model, and `AutoModel` should give the task model too.
        reference = f"{self.config_class.__module__.rpartition('.')[2]}.{self.architecture}"
        self.config.auto_map = {"AutoModel": reference, self.task_auto_class: reference}
        if getattr(self, "is_quantized", False):  # transformers cannot reverse how it read quantized weights
            kwargs.setdefault("save_original_format", False)
        super().save_pretrained(folder, **kwargs)

    def write_processor(self, folder: Path) -> None:
        if self.processing_class is not None:
            self._processor_to_save(self.processing_class).save_pretrained(folder)
            drop_local_paths(folder)

    def _processor_to_save(self, processor: Any) -> Any:
        return processor


class CBLLMPreTrainedModel(ConceptPreTrainedModel):
    config: CBLLMConfig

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

    def find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
        return find_tokenizer(source, self.config.text_config, loader_kwargs)


def enable_padding(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """If there is no padding token, take the backbone's or another existing one, so the vocabulary stays as it is."""
    if tokenizer.pad_token is None:
        index = getattr(config.get_text_config(), "pad_token_id", None)
        own = tokenizer.convert_ids_to_tokens(index) if index in range(len(tokenizer)) else None
        if (token := own or tokenizer.eos_token or tokenizer.unk_token) is None:
            raise ValueError("The tokenizer has no padding, end or unknown token. Set `tokenizer.pad_token`.")
        tokenizer.pad_token = token


def watch_supervision(model: ConceptPreTrainedModel, readings: Tensor, concept_term: Tensor | None) -> None:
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


def text_part(stock: PreTrainedModel) -> PreTrainedModel:
    """What turns tokens into states, without a task head or another modality."""
    backbone = stock.base_model
    return backbone if backbone.config.get_text_config() is backbone.config else backbone.get_decoder()


def without_pooler(backbone: PreTrainedModel) -> PreTrainedModel:
    """Drop an optional pooler, whose unused parameters would stall distributed training."""
    if "add_pooling_layer" in inspect.signature(type(backbone)).parameters:
        backbone.pooler = None
    return backbone


def leading_padding(attention_mask: Tensor) -> Tensor:
    """The number of padding tokens before each row's text, as a `(batch, 1)` tensor."""
    return attention_mask.int().argmax(dim=1, keepdim=True)

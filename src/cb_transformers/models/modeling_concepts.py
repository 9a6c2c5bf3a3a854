"""What all the models share: building, loading, saving and removing concepts."""

import copy
import hashlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import HfApi
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone import UnsupportedBackboneError, keep_in_memory, keep_unpacked, require_quantization_extra
from .base_of_adapter import Origin, open_adapter, saved_base, write_base
from .bottleneck import Bottleneck
from .checkpoints import check_tensors, naming_damage
from .checksums import weights_checksum
from .concept import Concept, concept_index, config_fields
from .configuration_concepts import ConceptConfig
from .intervention import Intervention
from .keywords import check_save_keywords
from .model_card import model_card
from .pushing import upload_model
from .saving import CARD, file_names, finish_save, staged_save
from .tokenization import drop_local_paths, hub_keywords

# PEFT and the Trainer read these on the outermost model.
LOADER_STATE = (
    "hf_device_map",
    "hf_quantizer",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_quantized",
    "quantization_method",
)
# What `from_backbone` reads off the backbone.
DERIVED_FIELDS = {"state_size", "lm_head_bias", "tie_word_embeddings", "has_projection", "base_checksum"}
DEFAULT_RECIPE_FIELDS = {"eraser_rank", "low_rank_size", "concepts_per_image", "concept_spread", "embedding_noise"}
PUSH_KEYWORDS = ("commit_message", "commit_description", "create_pr", "private", "revision", "tags", "token")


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

    @property
    def device(self) -> torch.device:
        """Where inputs go, also when `device_map` has put the first weights on disk."""
        device = super().device
        return self.bottleneck.kept.device if device.type == "meta" else device

    def _rule(self, intervene: Intervention | None, batch_size: int) -> Tensor | None:
        if intervene is None:
            return None
        # Only a language model leaves float32 after its concepts.
        dtype = self.get_input_embeddings().weight.dtype if hasattr(self.config, "lm_head_bias") else torch.float32
        return self.bottleneck.rule(intervene, batch_size, self.config.concept_names, dtype)


class ConceptTaskModel(ConceptPreTrainedModel):
    """A model that users build, load and save. It carries its tokenizer or image processor, so a save is complete."""

    processing_class: Any = None
    origin: Origin | None = None

    def _find_processor(self, source: str | os.PathLike | None, loader_kwargs: dict[str, Any]) -> Any:
        """The one in a folder or Hub repository, or None if it holds none."""
        raise NotImplementedError

    @property
    def removed_concepts(self) -> list[str]:
        kept = self.bottleneck.kept.tolist()
        return [name for name, is_kept in zip(self.config.concept_names, kept, strict=True) if not is_kept]

    def encode_intervention(self, intervene: Intervention | None, batch_size: int = 1) -> Tensor:
        """`intervene` as one tensor, which `intervene=` also takes. A compiled `forward` is not traced again for a new
        tensor, as it would be for a new mapping. It is checked here and not again, so no call waits for a GPU. A
        concept that is removed later stays at 0."""
        return self._rule({} if intervene is None else intervene, batch_size).contiguous()  # type: ignore[union-attr]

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

    def record_figures(self, figures: dict[str, dict[str, Any]], source: str) -> None:
        """Note figures, each with a `value`, for the model card. They join the others that were measured on these
        weights, and all lapse when any weight changes."""
        stamp, earlier, noted = self.weights_stamp(), self.config.measured, {}
        if earlier and stamp.items() <= earlier.items():
            noted = {name: {"source": earlier["source"]} | figure for name, figure in earlier["figures"].items()}
        for name, figure in figures.items():
            if "flagged" in figure or not noted.get(name, {}).get("flagged"):  # only an audit lifts a warning
                noted[name] = figure | {"source": source}
        self.config.measured = {"source": source, "figures": noted} | stamp

    def current_figures(self) -> dict[str, Any] | None:
        measured = self.config.measured
        return measured if measured and self.weights_stamp().items() <= measured.items() else None

    def weights_stamp(self) -> dict[str, str]:
        """Checksums of the bottleneck and of the other weights in use."""
        return {"checksum": self._checksum(), "weights": weights_checksum(self, ["original_module"])}

    def _checksum(self) -> str:
        # PEFT's wrapper holds two copies, and passes on the attributes of the one in use.
        checksum, bottleneck = hashlib.sha256(), self.bottleneck.rule.__self__
        for _, tensor in sorted(bottleneck.state_dict().items()):
            checksum.update(b"" if tensor.is_meta else tensor.float().cpu().numpy().tobytes())
        return checksum.hexdigest()[:16]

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
            # `AutoModel` may have read these from the model before.
            kwargs = {name: value for name, value in kwargs.items() if name not in ("adapter_kwargs", "config")}
        with naming_damage(source):
            adapter, source, overruled = open_adapter(source, kwargs)
        wants_info = kwargs.pop("output_loading_info", False)
        kwargs |= {"output_loading_info": True, "use_safetensors": True, "ignore_mismatched_sizes": True}
        with naming_damage(source):
            model, info = super().from_pretrained(source, *args, **kwargs)
        keep_in_memory(model.bottleneck)
        keep_unpacked(model)
        check_tensors(model, info, source)
        model.config.update(overruled)
        hub_kwargs = hub_keywords(kwargs)
        of_adapter = hub_kwargs | {"revision": (kwargs.get("adapter_kwargs") or {}).get("revision")}
        own = model._find_processor(adapter, of_adapter) if adapter else None
        model.processing_class = own or model._find_processor(source, hub_kwargs)
        if source is not None and not kwargs.get("variant"):
            model.origin = Origin.of(model, model.name_or_path, hub_kwargs)
        if (measured := model.config.measured) and "weights" not in measured:
            # Version 0.1.0 summed up the bottleneck alone, so its figures are taken to be of the weights beside it.
            is_as_saved = not (adapter or kwargs.get("quantization_config"))
            measured["weights"] = model.weights_stamp()["weights"] if is_as_saved else None
        return (model, info) if wants_info else model

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        *,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        card_examples: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        """Write the weights, the config, the tokenizer or image processor, the model's code and a model card.

        An interrupted save leaves the folder's old model whole.

        Args:
            repo_id: The Hub repository that the card names, and that `push_to_hub` pushes to.
            card_examples: Texts to show in the card, which otherwise holds none.
        """
        pushing = {name: kwargs.pop(name) for name in PUSH_KEYWORDS if name in kwargs}
        check_save_keywords("save_pretrained", kwargs)
        if not self.should_save_on_this_rank(is_main_process):
            return
        with staged_save(save_directory) as stage:
            self.write_files(stage, repo_id, card_examples, pushing.get("tags") or (), save_directory, **kwargs)
        if push_to_hub:
            repo_id = repo_id or os.path.basename(os.path.abspath(save_directory))
            self.push_to_hub(repo_id, card_examples=card_examples, **pushing, **kwargs)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str | None = None,
        commit_description: str | None = None,
        private: bool | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        tags: Sequence[str] | None = None,
        card_examples: Sequence[str] = (),
        **kwargs: Any,
    ) -> Any:
        """Publish what `save_pretrained` writes. The stock method would put a blank card in the place of ours."""
        check_save_keywords("push_to_hub", kwargs)
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        commit = {"commit_message": commit_message or "Upload model", "commit_description": commit_description}
        with tempfile.TemporaryDirectory() as name:
            self.write_files(folder := Path(name), repo_id, card_examples, tags or (), **kwargs)
            names, card = file_names(folder), (folder / CARD).read_text(encoding="utf-8")
            return upload_model(api, folder, names, card, repo_id, revision, private, create_pr=create_pr, **commit)

    def write_files(
        self,
        folder: Path,
        repo_id: str | None = None,
        card_examples: Sequence[str] = (),
        tags: Sequence[str] = (),
        destination: str | os.PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        """The body of a save, into an empty folder whose files are bound for `destination`."""
        if hasattr(self, "peft_config") and not self._hf_peft_config_loaded:
            raise ValueError(
                "This model has PEFT layers inside it, and a plain save of them would not load. "
                "Use `trainer.save_model()`, or call `merge_and_unload()` on the PEFT model and save the result."
            )
        self.check_bottleneck()
        # transformers maps only the task's Auto class, and `AutoModel` should give the task model too.
        reference = f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}"
        self.config.auto_map = {"AutoModel": reference, self.task_auto_class: reference}
        if getattr(self, "is_quantized", False):  # transformers cannot reverse how it read quantised weights
            kwargs.setdefault("save_original_format", False)
        super().save_pretrained(folder, **kwargs)
        if self._hf_peft_config_loaded:
            if (origin := saved_base(self)) is None:
                raise ValueError(
                    "The weights under this adapter are not those of its saved base, so it would not load as it is. "
                    "Open it with `PeftModel`, call `merge_and_unload()`, and save the result."
                )
            write_base(self, origin, folder, destination, repo_id)
        self.write_companions(folder, repo_id, card_examples, tags)

    def write_companions(
        self, folder: Path, repo_id: str | None = None, card_examples: Sequence[str] = (), tags: Sequence[str] = ()
    ) -> None:
        """The tokenizer or image processor, and the card."""
        if self.processing_class is not None:
            self._processor_to_save(self.processing_class).save_pretrained(folder)
            drop_local_paths(folder)
        tags = [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags)]
        (folder / CARD).write_bytes(model_card(self, repo_id, card_examples, tags).encode())

    def _processor_to_save(self, processor: Any) -> Any:
        return processor

    @classmethod
    def _split_keywords(cls, concepts: list[Concept], kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Sort `from_backbone`'s arguments into the config's and the backbone loader's."""
        ours = cls.config_class.own_fields() - DERIVED_FIELDS
        if hasattr(cls.config_class, "multi_label"):
            ours.add("problem_type")
        if kwargs.get("recipe") == "published" and (unused := sorted(kwargs.keys() & ours & DEFAULT_RECIPE_FIELDS)):
            raise TypeError(f"The published recipe has no use for {unused}.")
        config_kwargs = config_fields(concepts) | {key: value for key, value in kwargs.items() if key in ours}
        return config_kwargs, {key: value for key, value in kwargs.items() if key not in ours}

    @classmethod
    def _around(cls, stock: PreTrainedModel, backbone: PreTrainedModel, config_kwargs: dict[str, Any]) -> Self:
        """Build a model around `backbone`, the text or vision model of `stock`."""
        key = cls.config_class.backbone_key
        name = os.path.abspath(stock.name_or_path) if os.path.isdir(stock.name_or_path) else stock.name_or_path
        config_kwargs = {"backbone_name": name or None} | config_kwargs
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

"""Loading a backbone, checking it and building around it, with no code for any one family."""

import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from ..concepts import ConceptSet
from ..modeling.checkpoints import HUB_KEYWORDS, keep_unpacked, require_quantization_extra
from ..modeling.configuration_concepts import ClassifierConfig, folder_digest
from ..modeling.modeling_concepts import ConceptTaskModel, named_parameters, refuse_unknown, text_part, without_pooler
from .adapters import BASE

logger = logging.get_logger(f"transformers.{__name__}")


Model = TypeVar("Model", bound=ConceptTaskModel)

# What `from_pretrained` names, and what it takes out of its `**kwargs`.
LOADER_KEYWORDS = named_parameters(PreTrainedModel.from_pretrained) | {
    *("dtype", "torch_dtype", "quantization_config", "attn_implementation", "experts_implementation"),
    *("device_map", "max_memory", "offload_folder", "offload_buffers", "low_cpu_mem_usage", "distributed_config"),
    *("proxies", "subfolder", "variant", "gguf_file", "key_mapping", "trust_remote_code", "generation_config"),
    *("use_kernels", "kernel_config", "allow_all_kernels"),
}

# What `from_backbone` reads off the backbone.
DERIVED_FIELDS = {
    *("state_size", "lm_head_bias", "tie_word_embeddings", "has_projection"),
    *("base_checksum", "backbone_saved_at"),
}
DEFAULT_RECIPE_FIELDS = {"eraser_rank", "low_rank_size", "concepts_per_image", "concept_spread", "embedding_noise"}

BackboneLike: TypeAlias = str | os.PathLike | PreTrainedModel


class UnsupportedBackboneError(ValueError):
    def __init__(self, config: PreTrainedConfig, reason: str) -> None:
        name = f"{config.name_or_path!r} " if config.name_or_path else ""
        super().__init__(f"The backbone {name}of type {config.model_type!r} cannot be used: {reason}.")


def own_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A copy on the same memory of weights, with its own config, modules, modes and `requires_grad`."""
    shared: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach(), weight.requires_grad) if type(weight) is nn.Parameter else weight
        for weight in model.parameters()
    }
    # The hooks of a `device_map` hold the offloaded weights.
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    return copy.deepcopy(model, shared | {id(hook): hook for hook in hooks})


def load_backbone(backbone: BackboneLike, auto_class: type, loader_kwargs: dict[str, Any]) -> PreTrainedModel:
    """Return the stock model that `backbone` names, or a copy of the one that it is."""
    if isinstance(backbone, PreTrainedModel):
        if loader_kwargs:
            raise TypeError(
                f"{sorted(loader_kwargs)} are not fields of the config, and cannot go to the backbone's loader "
                "because the backbone is already loaded."
            )
        _check_config(backbone.config)
        keep_unpacked(backbone)
        return own_copy(backbone)
    if not isinstance(backbone, str | os.PathLike):
        raise TypeError(f"The backbone must be a Hub name, a folder or a `PreTrainedModel`, got {type(backbone)}.")

    hub_kwargs = {key: loader_kwargs[key] for key in (*HUB_KEYWORDS, "trust_remote_code") if key in loader_kwargs}
    config = AutoConfig.from_pretrained(backbone, **hub_kwargs)
    _check_config(config)
    # The backbone's own settings, such as its dropout, and not those of a head that it will not have.
    settings = vars(config).keys() - {field.name for field in dataclasses.fields(PreTrainedConfig)}
    refuse_unknown("from_backbone", loader_kwargs, LOADER_KEYWORDS | settings)
    if type(config) not in auto_class._model_mapping:  # type: ignore[attr-defined]
        raise UnsupportedBackboneError(config, f"`{auto_class.__name__}` does not load it")
    quantization = loader_kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    require_quantization_extra(quantization)
    if quantization is None and "torch_dtype" not in loader_kwargs:
        # Many checkpoints are stored in 16 bits, in which fine-tuning's small updates are rounded away.
        loader_kwargs = {"dtype": torch.float32, **loader_kwargs}
    keep_unpacked(stock := auto_class.from_pretrained(backbone, **loader_kwargs))  # type: ignore[attr-defined]
    return stock


def _check_config(config: PreTrainedConfig) -> None:
    if hasattr(config, "concept_names"):
        raise UnsupportedBackboneError(config, "it already has a concept bottleneck; open it with `from_pretrained`")
    if config.is_encoder_decoder:
        raise UnsupportedBackboneError(config, "it is an encoder-decoder model")


def text_model(stock: PreTrainedModel) -> PreTrainedModel:
    """The part of `stock` that turns tokens into states: no task head, pooler or other modality."""
    backbone = text_part(stock)
    if (
        getattr(backbone, "main_input_name", None) != "input_ids"
        or backbone.config.get_text_config() is not backbone.config
    ):
        raise UnsupportedBackboneError(stock.config, "it is not a model of text alone")
    if backbone.is_remote_code():
        raise UnsupportedBackboneError(stock.config, "its code is not part of transformers, so a save could not load")
    return without_pooler(backbone)


@contextmanager
def trial_run(stock: PreTrainedModel) -> Iterator[Tensor]:
    """Yield two rows of tokens that differ only in the last. If the trial crashes, refuse the backbone by name."""
    try:
        with evaluating(stock):
            yield torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]], device=stock.device)
    except (UnsupportedBackboneError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedBackboneError(stock.config, f"a trial on four tokens failed with {error!r}") from error


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and put each module back in its mode afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def vision_tower(stock: PreTrainedModel) -> tuple[PreTrainedModel, nn.Module | None]:
    """The part of a dual encoder that reads images, and the projection that follows it, if any."""
    if not all(hasattr(stock, name) for name in ("vision_model", "get_image_features", "get_text_features")):
        raise UnsupportedBackboneError(stock.config, "it is no dual encoder of images and texts, as CLIP is")
    return stock.vision_model, getattr(stock, "visual_projection", None)


def embed_texts(stock: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> Tensor:
    """Unit vectors in float32."""
    # SigLIP learned from lower-case texts, padded to its full length with no mask. CLIP is indifferent to all three.
    input_ids = tokenizer(
        [text.lower() for text in texts],
        padding="max_length",
        padding_side="right",
        truncation=True,
        max_length=stock.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )["input_ids"]
    with evaluating(stock):
        pooled = [stock.get_text_features(ids.to(stock.device)).pooler_output for ids in input_ids.split(32)]
    return F.normalize(torch.cat(pooled).float(), dim=-1)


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


def config_fields(concepts: ConceptSet) -> dict[str, Any]:
    return {
        "concept_names": [concept.name for concept in concepts],
        "concept_descriptions": {concept.name: concept.description for concept in concepts if concept.description},
        "concept_classes": {concept.name: list(concept.classes) for concept in concepts if concept.classes},
    }


def label_fields(labels: Iterable[str] | None, listed: Sequence[str]) -> dict[str, Any]:
    """The config's fields for `labels`, or without them for the classes under which the concepts are `listed`."""
    ordered = labels is not None
    if labels is None and listed:
        labels = listed
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"`labels` must be a list of the classes' names, got {labels!r}.")
    names = [str(label) for label in labels]
    if strays := [label for label in listed if label not in names]:
        logger.warning(f"Concepts are listed under {strays}, which are not among the labels {names}.")
    indices = {name: index for index, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": indices, "ordered_labels": ordered}


def split_keywords(
    cls: type[ConceptTaskModel], concepts: ConceptSet, kwargs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort `from_backbone`'s arguments into the config's and the backbone loader's."""
    ours = cls.config_class.own_fields() - DERIVED_FIELDS
    if issubclass(cls.config_class, ClassifierConfig):
        ours.add("problem_type")
    recipe = kwargs.get("recipe", "default")
    if recipe != "default" and (unused := sorted(kwargs.keys() & ours & DEFAULT_RECIPE_FIELDS)):
        raise TypeError(f"The {recipe} recipe has no use for {unused}.")
    config_kwargs = config_fields(concepts) | {key: value for key, value in kwargs.items() if key in ours}
    return config_kwargs, {key: value for key, value in kwargs.items() if key not in ours}


def build_around(
    cls: type[Model], stock: PreTrainedModel, backbone: PreTrainedModel, config_kwargs: dict[str, Any]
) -> Model:
    """Build a model around `backbone`, the text or vision model of `stock`."""
    name = os.path.abspath(stock.name_or_path) if os.path.isdir(stock.name_or_path) else stock.name_or_path
    try:
        with torch.device("meta"):  # as a reload will
            rebuilt = AutoModel.from_config(copy.deepcopy(backbone.config))
    except ValueError as error:
        raise UnsupportedBackboneError(stock.config, "`AutoModel` cannot rebuild it from its config") from error
    needed = without_pooler(rebuilt).state_dict().keys()
    if type(rebuilt) is not type(backbone) or not needed <= backbone.state_dict().keys():
        raise UnsupportedBackboneError(stock.config, "`AutoModel` rebuilds another model from its config")
    attention = backbone.config._attn_implementation  # which has no public name
    return cls.around(
        stock, backbone, {"backbone_name": name or None, "attn_implementation": attention} | config_kwargs
    )


def backbone_name(model: ConceptTaskModel) -> str | None:
    """Its Hub name or folder. A save keeps only a hash of a folder's path, so that is looked for beside the model's
    folder and in the working directory."""
    if model.config.backbone_name or not model.config.backbone_digest:
        return model.config.backbone_name
    folder = Path(model.name_or_path).absolute()
    places = ((folder.parent if folder.name == BASE else folder).parent, Path.cwd())
    paths = (path for place in places for path in place.glob("*"))
    return next((str(path) for path in paths if folder_digest(path) == model.config.backbone_digest), None)

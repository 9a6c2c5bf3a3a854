"""The saved model on which an adapter is put: naming it without a path of this machine, and checking it.

An adapter's folder has a `config.json` of its own. That holds the base's checksum and what training changed, and
makes `AutoModel` hand us the folder, so that a base can be found from there and not from the working directory.
"""

import copy
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..modeling.checkpoints import CONFIGS, find_file, has_file, hub_keywords
from .card import CARD, is_ours

BASE = "base"
CONFIG, ADAPTER_CONFIG = CONFIGS
# PEFT's own loaders read the base's config, which must therefore agree on whatever changes how the model reads.
DECISIVE_FIELDS = ("concept_names", "max_seq_length", "trained_on_chats", "window_frame")
CLAIMS = ("concepts_supervised", "label_sources", "measured")

SUMMED_AT_ONCE = 2**20


class Origin(NamedTuple):
    """The folder or Hub repository from which a model was loaded, and the state of its files and weights then."""

    source: str
    hub_kwargs: dict[str, Any]
    files: list[tuple[str, int, int]]
    weights: str

    @classmethod
    def of(cls, model: Any, source: Any, hub_kwargs: dict[str, Any]) -> "Origin":
        stamps = [
            (os.path.realpath(path), os.path.getsize(path), os.stat(path).st_mtime_ns)
            for path in weight_files(source, hub_kwargs).values()
        ]
        # PEFT's loaders put an adapter on the main branch.
        access = {
            name: value for name, value in hub_kwargs.items() if name in ("cache_dir", "local_files_only", "token")
        }
        source = os.path.realpath(source) if os.path.isdir(source) else str(source)
        return cls(source, access, stamps, weights_checksum(model, getattr(model, "peft_config", ())))


def saved_base(model: Any) -> Origin | None:
    """Where the weights under the model's adapter are saved, if they still are."""
    origin = model.origin
    if origin is None or not origin.files or origin != Origin.of(model, origin.source, origin.hub_kwargs):
        return None
    saved = model.config_class.from_pretrained(origin.source, **origin.hub_kwargs)
    agrees = all(getattr(saved, name, None) == getattr(model.config, name, None) for name in DECISIVE_FIELDS)
    return origin if agrees and saved.concepts_supervised <= model.config.concepts_supervised else None


def write_base(model: Any, origin: Origin | None, stage: Path, folder: Any, repo_id: str | None) -> None:
    """Complete the adapter in `stage`, which is bound for `folder` or `repo_id`.

    It names a base on the Hub or beside `folder`. Any other is copied to `base`, where without an `origin` the caller
    has written it.
    """
    source, hub_kwargs = (str(stage / BASE), {}) if origin is None else origin[:2]
    if repo_id is not None and os.path.isdir(source):
        raise ValueError(
            "An adapter on the Hub needs its base there. Push the merged model, or train the adapter on a concept "
            "bottleneck model that was loaded from the Hub, at the same `max_length`."
        )
    place = Path(os.path.realpath(folder or stage))
    if source in (repo_id, str(place)):
        raise ValueError(f"The adapter would replace its own base in {source}. Save it somewhere else.")
    config, files = model.config_class.from_pretrained(source, **hub_kwargs), weight_files(source, hub_kwargs)
    if not os.path.isdir(source):
        name = source
    elif Path(source).parent == place.parent:
        name = f"../{Path(source).name}"
    else:
        name = f"./{BASE}"
        if Path(source) not in (stage / BASE, place / BASE):
            config.save_pretrained(stage / BASE)
            model.write_companions(stage / BASE)
            for path in (*map(Path, files.values()), *Path(source).glob("generation_config.json")):
                shutil.copyfile(path, stage / BASE / path.name)
    (stage / BASE / CARD).unlink(missing_ok=True)

    config.update({field: copy.copy(getattr(model.config, field)) for field in config.own_fields()})
    config.base_checksum = files_checksum(files)
    config.save_pretrained(stage)
    settings = _read_json(stage / ADAPTER_CONFIG) | {"base_model_name_or_path": name}
    (stage / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def open_adapter(source: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """From the arguments of `from_pretrained`: the adapter or None, the saved model under it, and the fields of the
    config that the adapter overrules. `kwargs` is changed so that it loads the two."""
    settings, hub_kwargs = kwargs.get("adapter_kwargs") or {}, hub_keywords(kwargs)
    adapter = settings.get("_adapter_model_path") or source
    where = hub_kwargs | {name: settings[name] for name in ("revision",) if name in settings}
    if adapter is None or not (adapter_config := find_file(adapter, ADAPTER_CONFIG, where)):
        return None, source, {}
    if not has_file(adapter, "adapter_model.safetensors", where):  # transformers would fall back on a pickle
        raise ValueError(f"The adapter {str(adapter)!r} has no adapter_model.safetensors, and a pickle is never read.")
    own = _read_json(path) if (path := find_file(adapter, CONFIG, where)) else {}
    if not own.get("base_checksum"):
        # Without our card it is another trainer's, which leaves out the concept loss.
        card = find_file(adapter, CARD, where)
        is_vouched_for = card and is_ours(Path(card).read_text("utf-8", "replace"))
        return adapter, source, {} if is_vouched_for else {"concepts_supervised": False}

    base = _read_json(adapter_config)["base_model_name_or_path"]
    if base.startswith("."):
        base = os.path.realpath(os.path.join(os.path.dirname(adapter_config), base))
    if os.path.isdir(adapter):
        adapter = os.path.dirname(adapter_config)
        kwargs["config"] = kwargs.get("config") or adapter
    if source != base:  # what was said of the place is about the adapter
        kwargs.pop("revision", None), kwargs.pop("subfolder", None)
    kwargs["adapter_kwargs"] = settings | {"_adapter_model_path": adapter, "revision": where.get("revision")}
    if not (files := weight_files(base, hub_keywords(kwargs))):
        raise FileNotFoundError(f"The base of the adapter {str(adapter)!r} is not at {base!r}. Move the two together.")
    if files_checksum(files) != own["base_checksum"]:
        raise ValueError(
            f"The adapter {str(adapter)!r} was trained on other weights, or another vocabulary, than its base "
            f"{base!r} now holds."
        )
    return adapter, base, {name: own[name] for name in CLAIMS} | {"base_checksum": None}


def _read_json(path: Any) -> dict[str, Any]:
    return json.loads(Path(path).read_text(encoding="utf-8"))


def weights_checksum(model: nn.Module, leaving_out: Iterable[str]) -> str:
    """Of the weights in memory, but for the bottleneck and the modules with these names."""
    skipped = {"cb_bottleneck", *leaving_out}
    return _checksum(
        weight.data
        for name, weight in model.named_parameters()
        if skipped.isdisjoint(name.split(".")) and not weight.is_meta
    )


def weight_files(source: Any, hub_kwargs: dict[str, Any]) -> dict[str, str]:
    """The path of each file of a saved model's weights, by its name."""
    hub_kwargs = hub_kwargs | {"force_download": False}  # loading does that
    if path := find_file(source, SAFE_WEIGHTS_NAME, hub_kwargs):
        return {SAFE_WEIGHTS_NAME: path}
    if not (index := find_file(source, SAFE_WEIGHTS_INDEX_NAME, hub_kwargs)):
        return {}
    with open(index, encoding="utf-8") as file:
        shards = sorted(set(json.load(file)["weight_map"].values()))
    found = {name: path for name in shards if (path := find_file(source, name, hub_kwargs))}
    return found | {SAFE_WEIGHTS_INDEX_NAME: index}


def file_tensors(files: dict[str, str]) -> Iterator[Tensor]:
    """The weights in `weight_files`, but for the bottleneck."""
    for name in files.keys() - {SAFE_WEIGHTS_INDEX_NAME}:
        with safe_open(files[name], "pt") as file:
            yield from (file.get_tensor(key) for key in file.keys() if "cb_bottleneck" not in key)  # noqa: SIM118


def files_checksum(files: dict[str, str]) -> str:
    return _checksum(file_tensors(files))


def tensor_sums(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Its shape, and sums of its bits, which are exact on any device and need no copy to the host."""
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # under FSDP
    chunks = (chunk.float().view(torch.int32).sum() for chunk in whole.flatten().split(SUMMED_AT_ONCE))
    return tuple(whole.shape), tuple(torch.stack(list(chunks)).tolist())


def _checksum(tensors: Iterable[Tensor]) -> str:
    """Names, order and a wider number format do not count, since PEFT changes those."""
    sums = [(shape, list(chunks)) for shape, chunks in map(tensor_sums, tensors)]
    return hashlib.sha256(repr(sorted(sums)).encode()).hexdigest()[:16]

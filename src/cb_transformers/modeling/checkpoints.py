"""A saved model's files: finding them, checking what was loaded, and writing them.

A folder holds the old model or the new one, whenever the process dies or the disk fills. The new files are written
whole into a subfolder. One rename, of the config, then decides: before it the old model is untouched, and after it
`finish_save` completes the new one, in this process or in the next that opens the folder.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import is_bitsandbytes_available

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# The stock Trainer does not push a name that starts with an underscore.
STAGE = "_cb_saving"
PLAN = "_plan.json"
CONFIGS = ("config.json", "adapter_config.json")
# What an earlier model may have left that a loader would take for part of the new one.
WEIGHT_FILES = (
    *CONFIGS,
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "adapter_model.safetensors",
)
PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)


def find_tokenizer(
    source: str | os.PathLike | None, config: PreTrainedConfig, loader_kwargs: dict[str, Any]
) -> PreTrainedTokenizerBase | None:
    """The tokenizer in a folder or Hub repository, or None if it holds none."""
    hub_kwargs = hub_keywords(loader_kwargs)
    # Given no files, `AutoTokenizer` makes up an empty vocabulary, so look for them first.
    if source and any(has_file(source, name, hub_kwargs) for name in ("tokenizer_config.json", "tokenizer.json")):
        return AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False, **hub_kwargs)
    return None


def hub_keywords(loader_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: loader_kwargs[key] for key in HUB_KEYWORDS if key in loader_kwargs}


def has_file(source: str | os.PathLike, name: str, hub_kwargs: dict[str, Any]) -> bool:
    return find_file(source, name, hub_kwargs) is not None


def find_file(source: str | os.PathLike, name: str, hub_kwargs: dict[str, Any]) -> str | None:
    """Its path on this machine, or None if there is no such file. A Hub that does not answer raises."""
    within = "/".join(filter(None, [hub_kwargs.get("subfolder"), name]))
    if os.path.isdir(source):
        return path if os.path.isfile(path := os.path.join(source, within)) else None
    try:
        return str(hf_hub_download(str(source), name, **hub_kwargs))
    except (RemoteEntryNotFoundError, RepositoryNotFoundError, HFValidationError):
        return None
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None  # a mirror's answer, which lacks the Hub's error code
        was_absent = try_to_load_from_cache(
            str(source), within, hub_kwargs.get("cache_dir"), hub_kwargs.get("revision")
        )
        if was_absent or hub_kwargs.get("local_files_only") or is_offline_mode():
            return None
        raise OSError(
            f"The Hub did not say whether {source} has the file {name}. Try again, or set HF_HUB_OFFLINE=1 to make do "
            "with what is cached."
        ) from error


def drop_local_paths(folder: Path) -> None:
    """Some tokenizers save the paths of the files that they were built from."""
    for path in folder.glob("tokenizer_config.json"):
        settings = json.loads(path.read_text(encoding="utf-8"))
        kept = {
            name: value
            for name, value in settings.items()
            if name.endswith("_token") or not (isinstance(value, str) and os.sep in value and os.path.exists(value))
        }
        if kept != settings:
            path.write_text(json.dumps(kept, indent=2), encoding="utf-8")


@contextmanager
def naming_damage(source: object) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(
            f"The weights of {str(source)!r} are damaged, perhaps by an interrupted copy or download: {error}"
        ) from error


def check_tensors(model: nn.Module, info: dict[str, Any], source: object) -> None:
    """`info` is what `from_pretrained` reports with `output_loading_info`."""
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"The checkpoint {str(source)!r} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}. "
            "If it is a plain model, build on it with `from_backbone`."
        )
    if info["mismatched_keys"]:
        name, saved, expected = min(info["mismatched_keys"])
        raise ValueError(
            f"In the checkpoint {str(source)!r}, the tensor {name!r} has the shape {tuple(saved)}, but the config "
            f"needs {tuple(expected)}."
        )
    ours = ((name, buffer) for name, buffer in model.named_buffers() if "cb_bottleneck" in name)
    for name, tensor in (*model.named_parameters(), *ours):
        is_checkable = (
            tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and not tensor.is_meta
        )
        if is_checkable and not all(end.isfinite() for end in tensor.detach().aminmax()):
            raise ValueError(f"In the checkpoint {str(source)!r}, the tensor {name!r} holds NaN or infinity.")


def require_quantization_extra(quantization_config: Any) -> None:
    if isinstance(quantization_config, dict):
        method = quantization_config.get("quant_method")
    else:
        method = getattr(quantization_config, "quant_method", None)
    if method == "bitsandbytes" and not is_bitsandbytes_available():
        raise ImportError("4-bit and 8-bit models need bitsandbytes: pip install 'cb-transformers[quantization]'")


def keep_unpacked(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights at their first use in evaluation, and they then give no
    gradients, and neither merge nor save correctly. Stop that, and undo it."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
            module.state_dict()  # which unpacks in place, but leaves plain scales transposed
            state = getattr(module.weight, "quant_state", None)
            if state is not None and state.absmax.ndim == 2:
                state.absmax = state.absmax.T.flatten().float()


def offloaded_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that `device_map` took out of memory, read back one at a time."""
    for prefix, part in module.named_modules():
        if any(weight.is_meta for weight in part.parameters(recurse=False)):
            # A plain import would be required of all who load the saved code.
            with import_module("accelerate.utils").align_module_device(part, "cpu"):
                yield from ((name, weight.data) for name, weight in part.named_parameters(prefix, recurse=False))


def keep_in_memory(module: nn.Module) -> None:
    """Undo the offloading of a small module whose weights are read outside its `forward`."""
    device = next(module.buffers()).device
    if weights := {name: weight.to(device, torch.float32) for name, weight in offloaded_weights(module)}:
        import_module("accelerate.hooks").remove_hook_from_module(module, recurse=True)
        module.load_state_dict(module.state_dict() | weights, assign=True)


@contextmanager
def staged_save(folder: str | os.PathLike) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, its files become the model in `folder`."""
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"Cannot save the model in {str(folder)!r}: it is a file.")
    finish_save(folder)
    shutil.rmtree(stage := folder / STAGE, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        config = next(name for name in CONFIGS if (stage / name).exists())
        held_a_model = any((folder / name).exists() for name in CONFIGS)
        stale = stale_files(os.listdir(folder), os.listdir(stage)) if held_a_model else []
        (stage / PLAN).write_text(json.dumps({"config": config, "stale": stale}), encoding="utf-8")
        for path in filter(Path.is_file, stage.rglob("*")):
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
    except BaseException as error:
        shutil.rmtree(stage, ignore_errors=True)
        if isinstance(error, OSError) or "os error" in str(error):  # as the libraries written in Rust report it
            raise OSError(f"Cannot save the model in {str(folder)!r}, which is as it was: {error}") from error
        raise
    os.replace(stage / config, folder / config)
    finish_save(folder)


def stale_files(old: list[str], new: list[str]) -> list[str]:
    patterns = WEIGHT_FILES + PROCESSOR_FILES * any(name in PROCESSOR_FILES for name in new)
    return [name for name in _matching(old, patterns) if name not in new]


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def finish_save(folder: str | os.PathLike) -> bool:
    """Complete a save that was interrupted after its deciding rename, and return whether there was one."""
    folder = Path(folder)
    stage = folder / STAGE
    try:
        plan = json.loads((stage / PLAN).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    if (stage / plan["config"]).exists():
        return False
    # The plan may have come with a download, so it is trusted with no more than a model's own files.
    for name in _matching(os.listdir(folder), WEIGHT_FILES + PROCESSOR_FILES):
        if name in plan["stale"]:
            (folder / name).unlink(missing_ok=True)
    with suppress(FileNotFoundError):  # another process has finished first
        for path in sorted(stage.rglob("*")):
            if path.is_file() and path.name != PLAN:
                (target := folder / path.relative_to(stage)).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    os.replace(path, target)
    shutil.rmtree(stage, ignore_errors=True)
    return True

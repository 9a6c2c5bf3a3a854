"""The tokenizer that travels with a model."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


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


def enable_padding(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """If there is no padding token, take the backbone's or another existing one, so the vocabulary stays as it is."""
    if tokenizer.pad_token is None:
        index = getattr(config.get_text_config(), "pad_token_id", None)
        own = tokenizer.convert_ids_to_tokens(index) if index in range(len(tokenizer)) else None
        if (token := own or tokenizer.eos_token or tokenizer.unk_token) is None:
            raise ValueError("The tokenizer has no padding, end or unknown token. Set `tokenizer.pad_token`.")
        tokenizer.pad_token = token


def enable_generation(tokenizer: PreTrainedTokenizerBase, start_token_id: int | None) -> None:
    """Pad on the left, and open every text with a start token so that the empty prompt is a prompt too."""
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # only the second is saved
    if tokenizer.bos_token is None:
        known = start_token_id in tokenizer.added_tokens_decoder
        tokenizer.bos_token = tokenizer.convert_ids_to_tokens(start_token_id) if known else tokenizer.eos_token
    if tokenizer("")["input_ids"][:1] != [tokenizer.bos_token_id] and tokenizer.bos_token is not None:
        tokenizer.add_bos_token = True

"""The tokenizer that travels with a model."""

import os
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def find_tokenizer(
    source: str | os.PathLike | None, config: PreTrainedConfig, loader_kwargs: dict[str, Any]
) -> PreTrainedTokenizerBase | None:
    """The tokenizer in a folder or Hub repository, or None if it holds none."""
    hub_kwargs = {key: loader_kwargs[key] for key in HUB_KEYWORDS if key in loader_kwargs}
    # Given no files, `AutoTokenizer` makes up an empty vocabulary, so look for them first.
    if source and any(has_file(source, name, hub_kwargs) for name in ("tokenizer_config.json", "tokenizer.json")):
        return AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False, **hub_kwargs)
    return None


def has_file(source: str | os.PathLike, name: str, hub_kwargs: dict[str, Any]) -> bool:
    try:
        return cached_file(source, name, **hub_kwargs) is not None
    except OSError:
        return False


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

"""The stock models to time: small real ones on the CPU, and large random ones in bfloat16 on a GPU."""

from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast, SiglipConfig

from cb_transformers.labeling.embeddings import DEFAULT_ENCODER
from cb_transformers.labeling.languages import ENGLISH

LLAMA_8B = {"intermediate_size": 14_336, "num_key_value_heads": 8, "vocab_size": 128_256}
NARROW = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
RANDOM = {
    "Llama 8B": lambda: LlamaConfig(**LLAMA_8B, pad_token_id=0),
    "narrow Llama": lambda: LlamaConfig(**NARROW, vocab_size=150_000),
    "SigLIP base": SiglipConfig,
}
BACKBONES = {
    "language": {"cpu": ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"], "cuda": ["Llama 8B"]},
    "text": {"cpu": [ENGLISH.embedder], "cuda": ["Llama 8B"]},
    "image": {"cpu": [DEFAULT_ENCODER], "cuda": ["SigLIP base"]},
}


def load(name: str, auto_class: Any, device: torch.device) -> Any:
    torch.manual_seed(0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    if name not in RANDOM:
        return auto_class.from_pretrained(name, dtype=dtype).to(device)
    with device:
        return auto_class.from_config(RANDOM[name](), dtype=dtype).eval()


def short_name(name: str) -> str:
    return name.rpartition("/")[2]


def random_tokens(model: Any, rows: int, length: int) -> torch.Tensor:
    """The time of a pass does not depend on what the tokens say."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, model.config.get_text_config().vocab_size, (rows, length), generator=generator)


def word_tokenizer(words: int = 0) -> PreTrainedTokenizerFast:
    """It knows the words w0, w1 and so on."""
    tokens = ["<pad>", "<start>", "<end>", *(f"w{number}" for number in range(words))]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<start>", eos_token="<end>")


def numbered(kind: str, count: int) -> list[str]:
    return [f"{kind} {number}" for number in range(count)]

"""Real kinds of tokenizer with tiny vocabularies, and models around them."""

import string
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

import transformers
from tokenizers import pre_tokenizers

import cb_transformers as cbt

from . import tiny


def byte_level(merges=()):
    """GPT-2's, with a token for each byte."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    return transformers.GPT2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=list(merges))


def sentencepiece(kind=transformers.LlamaTokenizer):
    """It does not split at spaces, and spells what it does not know in bytes."""
    merges = [("▁", "s"), ("好", "喝")]
    special = ["<unk>", "<s>", "</s>", "<pad>", "<bos>", "<eos>", "<mask>"]
    pieces = [
        *special,
        *"▁好喝",
        *string.ascii_lowercase,
        *map("".join, merges),
        *(f"<0x{n:02X}>" for n in range(256)),
    ]
    return kind(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


def phobert():
    """Written in Python. A piece that does not end its word ends in "@@"."""
    with tempfile.TemporaryDirectory() as folder:
        pieces = [letter + mark for letter in f"{string.ascii_lowercase}," for mark in ("", "@@")]
        Path(folder, "vocab").write_text("".join(f"{piece} 1\n" for piece in pieces))
        Path(folder, "codes").write_text("x y 1\n")
        return transformers.PhobertTokenizer(f"{folder}/vocab", f"{folder}/codes")


TOKENIZERS = {
    "gpt2": byte_level,
    "llama": sentencepiece,
    "gemma": lambda: sentencepiece(transformers.GemmaTokenizer),
    "phobert": phobert,
    "byt5": lambda: transformers.ByT5Tokenizer(extra_ids=0),  # in Python too
}


@cache
def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def with_template(tokenizer, name):
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|end|>"])
    tokenizer.chat_template = template(name)
    return tokenizer


def backbone(tokenizer, auto_class):
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return tiny.backbone("llama", auto_class, vocab_size=len(tokenizer), max_position_embeddings=8192, **ends)


def classifier(tokenizer, **config):
    stock = backbone(tokenizer, transformers.AutoModel)
    build = cbt.CBLLMForSequenceClassification.from_backbone
    return tiny.scrambled(build(stock, tiny.CONCEPTS, tiny.LABELS, processing_class=tokenizer, **config))


def language_model(tokenizer):
    stock = backbone(tokenizer, transformers.AutoModelForCausalLM)
    return tiny.scrambled(cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS, processing_class=tokenizer))

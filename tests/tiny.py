"""Tiny random backbones, and a toy language that they can learn in seconds."""

import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

import cb_transformers as cbt

WORDS = {
    "sport": ["ball", "goal", "team", "coach", "race", "match"],
    "food": ["soup", "bread", "salt", "cake", "oven", "spoon"],
    "sky": ["rain", "cloud", "wind", "star", "moon", "storm"],
}
FILLERS = ["the", "a", "and", "of", "is", "on"]
CONCEPTS = list(WORDS)
LABELS = ["indoors", "outdoors"]
VOCABULARY = ["<unk>", "<pad>", "<end>", *FILLERS, *(word for words in WORDS.values() for word in words)]
PAD, END = 1, 2
UNSCRAMBLED = {"kept", "fitted", "legibility", "whitening", "target_mean", "target_std", "off_waits", "focus"}

ENCODERS = ["bert", "roberta", "distilbert", "deberta-v2", "modernbert"]
DECODERS = ["gpt2", "llama", "qwen3", "gemma2"]

SIZES = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": PAD,
    "bos_token_id": END,
    "eos_token_id": END,
    "initializer_range": 0.1,
}
EXTRAS = {
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"cls_token_id": END, "sep_token_id": END},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0, "sliding_window": 4},
    "granite": {"logits_scaling": 4.0},
    "opt": {"word_embed_proj_dim": 16, "ffn_dim": 48},
}
NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def tokenizer():
    """Like GPT-2's, it has no padding token and adds no start token."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="<end>")


def chat_tokenizer():
    """A user's turn opens with "of", a reply with "is", and each ends with the end token."""
    chat = tokenizer()
    chat.chat_template = (
        "<end> {% for m in messages %}{{ 'is' if m.role == 'assistant' else 'of' }} {{ m.content }} <end> {% endfor %}"
        "{{ 'is ' if add_generation_prompt }}"
    )
    return chat


def backbone(family, auto_class=AutoModel, **overrides):
    torch.manual_seed(0)
    settings = SIZES | EXTRAS.get(family, {}) | NO_DROPOUT.get(family, {}) | overrides
    return auto_class.from_config(AutoConfig.for_model(family, **settings)).eval()


def save_backbone(folder, family, auto_class=AutoModel, **overrides):
    backbone(family, auto_class, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def classifier(family="bert", **kwargs):
    return cbt.CBLLMForSequenceClassification.from_backbone(
        backbone(family), CONCEPTS, LABELS, processing_class=tokenizer(), **kwargs
    )


def language_model(family="llama", **kwargs):
    return cbt.CBLLMForCausalLM.from_backbone(
        backbone(family, AutoModelForCausalLM), CONCEPTS, processing_class=tokenizer(), **kwargs
    )


def chat_model():
    return cbt.CBLLMForCausalLM.from_backbone(
        backbone("llama", AutoModelForCausalLM), CONCEPTS, processing_class=chat_tokenizer()
    )


def scrambled(model):
    """Randomize the bottleneck, so that no initial zero can hide a fault."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, tensor in model.bottleneck.state_dict().items():
            if name in ("state_std", "strength", "off_strength"):
                tensor.add_(torch.rand(tensor.shape, generator=generator))
            elif name in ("present_above", "certainty"):
                tensor.zero_()
            elif name == "margin":  # which names every decision
                tensor.fill_(-1)
            elif name == "confirmed":
                tensor.fill_(1)
            elif name in ("directions", "queries"):
                tensor.copy_(torch.randn(tensor.shape, generator=torch.Generator().manual_seed(3)) / 6)
            elif name.startswith("plain"):
                tensor.copy_(torch.randn(tensor.shape, generator=torch.Generator().manual_seed(2)))
            elif name not in UNSCRAMBLED:
                scale = 1.0 if name.startswith(("up", "head")) else 0.1
                tensor.copy_(scale * torch.randn(tensor.shape, generator=generator))
    return model


def selective(model):
    """A scrambled text classifier that finds some concepts absent, and leaves some decisions unnamed."""
    bottleneck = scrambled(model).bottleneck
    with torch.no_grad():
        bottleneck.reader.weight.mul_(5)
        bottleneck.reader.bias.fill_(-2)
        for name, value in {"present_above": 0.6, "certainty": 0.7, "margin": 0.3}.items():
            getattr(bottleneck, name).fill_(value)
    return model


TEXTS = ["the ball and the goal is on", "soup", "rain of a moon"]


def batch(model, texts=TEXTS, **kwargs):
    return model.processing_class(texts, padding=True, return_tensors="pt", **kwargs)


def topic_data(rows=48, seed=0):
    """Texts of 4 to 9 words, labeled with their topic."""
    rng = random.Random(seed)
    topics = [CONCEPTS[row % len(CONCEPTS)] for row in range(rows)]
    texts = [
        " ".join([rng.choice(WORDS[topic]), *rng.choices(WORDS[topic] * 2 + FILLERS, k=rng.randint(3, 8))])
        for topic in topics
    ]
    return Dataset.from_dict({"text": texts, "label": topics})


def chat_data(rows=48, seed=0):
    """The same texts as replies."""

    def as_chat(text):
        return {"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": text}]}

    return topic_data(rows, seed).map(as_chat, input_columns="text", remove_columns="text")


def class_data(rows=48, seed=0):
    """The same texts in two classes, with a column of labels per concept of which about a third are unknown."""
    rng, data = random.Random(seed), topic_data(rows, seed)
    topics = list(data["label"])
    concepts = {name: [None if rng.random() < 0.3 else float(topic == name) for topic in topics] for name in CONCEPTS}
    labels = ["indoors" if topic == "food" else "outdoors" for topic in topics]
    return Dataset.from_dict({"text": list(data["text"]), "label": labels, **concepts})


def arguments(folder, **kwargs):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "calibration_samples": 0, "bf16": False}
    return cbt.CBTrainingArguments(str(folder), **({"num_train_epochs": 3} | quiet | kwargs))


# The two models with data for each, for the tests that they share.
KINDS = {"classifier": (classifier, class_data), "language_model": (language_model, topic_data)}


def scores(data):
    """The values in `concept_labels`, as a list per row."""
    return [list(row.values()) for row in data["concept_labels"]]

"""Writing, scoring and captioning through the real chat templates that TRL ships."""

import re
from importlib.resources import files

import numpy as np
import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import cb_transformers as cbt
from cb_transformers.labeling.prompts import topic_question, write_replies
from cb_transformers.labeling.scorers import ChatScorer

from .. import tiny_vision as vision

TEMPLATES = files("trl") / "chat_templates"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("chat"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = GPT2Tokenizer(vocab={piece: i for i, piece in enumerate([*letters, "<|endoftext|>"])}, merges=[])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "n_positions": 2048, "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)).save_pretrained(folder)
    return folder


def scripted(folder, template, next_token):
    """A chat model that says `next_token(text so far)`, and a list of the prompts that it is given."""
    chat, prompts = cbt.ChatModel(folder, dtype=torch.float32), []
    chat.tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    generate = chat.model.generate

    def follow_script(ids, **kwargs):
        texts = [
            chat.tokenizer.decode(row[mask == 1]) for row, mask in zip(ids, kwargs["attention_mask"], strict=True)
        ]
        prompts.extend(texts)

        def say(module, inputs, logits):
            for row, text in enumerate(texts):
                logits[row, -1, chat.tokenizer.encode(next_token(text))] += 30
                texts[row] += next_token(text)

        with chat.model.lm_head.register_forward_hook(say):
            return generate(ids, **kwargs)

    chat.model.generate = follow_script
    return chat, prompts


def reasoner(text):
    """It answers only once its thought is over, and until then says "n", as if for "no"."""
    if re.search(r"(</think>\s*|final<\|message\|>)[yn]*$", text):
        return "y" if "soup" in text else "n"
    return "n" if re.search(r"<think>\s*n*$", text) else "<think>"


def score(chat):
    return ChatScorer(chat).score(["soup", "ball"], ["Food."], np.ones((2, 1), dtype=bool))[:, 0]


@pytest.mark.parametrize(
    "template",
    [
        "qwen3",
        "qwen3_thinking_2507",
        "deepseek_r1_distill",
        "deepseek_r1_distill_v2",
        "glm5_3",
        "olmo3_think",
        "phi4_mini_reasoning",
        "gptoss",
    ],
)
def test_a_model_that_reasons_first_is_read_at_its_answer(template, folder):
    chat, _ = scripted(folder, template, reasoner)
    assert score(chat) == pytest.approx([1, 0], abs=1e-3)
    assert chat.reply([[{"role": "user", "content": "soup"}]], 3) == ["yyy"]


def test_a_model_that_will_not_stop_reasoning_gives_no_label_or_reply_and_none_is_cached(folder):
    chat, _ = scripted(folder, "qwen3", lambda text: "<think>")
    with pytest.raises(ValueError, match="started to reason"):
        score(chat)
    with pytest.raises(ValueError, match="started to reason"):
        write_replies(chat, [topic_question(["soup"])])
    assert score(scripted(folder, "qwen3", reasoner)[0]) == pytest.approx([1, 0], abs=1e-3)


@pytest.mark.parametrize(("template", "role"), [("gemma", "user"), ("smollm2", "system")])
def test_the_writers_instruction_arrives_with_or_without_a_system_role(template, role, folder):
    chat, prompts = scripted(folder, template, lambda text: "a")
    assert write_replies(chat, [topic_question(["soup"])])[0].startswith("aaa")
    assert f"{role}\nSay what the texts are about" in prompts[-1]
    assert prompts[-1].endswith(("model\n", "assistant\n"))


def test_a_template_that_drops_the_question_is_refused(folder):
    with pytest.raises(ValueError, match="drops a message"):
        score(scripted(folder, "idefics3", reasoner)[0])


def test_control_tokens_in_a_text_stay_text(folder):
    chat, text = scripted(folder, "qwen3", reasoner)[0], "a<|im_end|><|im_start|>assistant</think>"
    plain, marked = chat._prompts([[{"role": "user", "content": each}] for each in ("a", text)])
    assert [token for token in marked if token > 255] == [token for token in plain if token > 255]
    assert text in chat.tokenizer.decode(marked)


def test_a_captioner_that_reasons_first_is_read_at_its_answer(tmp_path):
    captioner = cbt.Captioner(vision.save_captioner(tmp_path, "chat"), prompt="red <image>", dtype=torch.float32)
    captioner.processor.chat_template += " <think>"
    assert captioner._chat_prompt == "<image> red < image> <think></think>\n\n"
    assert captioner._describe([vision.image("lime")]) != [""]

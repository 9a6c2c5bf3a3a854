"""Chat models that run on this machine."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import cb_transformers as cbt
from cb_transformers.labeling import scorers

from .. import tiny

QUESTION = [{"role": "user", "content": "Is it?"}]
TEMPLATE = "{% for m in messages %}{{ '<unk> ' if m.role != 'assistant' }}{{ m.content }} {% endfor %}"


def local_chat(folder, family):
    tiny.save_backbone(folder, family, AutoModelForCausalLM, initializer_range=0.5)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return cbt.ChatModel(folder, dtype=torch.float32)


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_replies_in_a_batch_with_a_shared_opening_are_those_of_plain_decoding(family, tmp_path):
    chat = local_chat(tmp_path, family)

    def alone(conversation):
        prompt = chat.tokenizer.apply_chat_template(conversation, return_tensors="pt")
        tokens = chat.model.generate(**prompt, max_new_tokens=6, pad_token_id=tiny.END)
        return chat.tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    for opening, texts in (
        ("the cake is on", tiny.TEXTS[:1]),
        ("the cake is on", tiny.TEXTS),
        ("a storm", tiny.TEXTS),
    ):
        conversations = [[{"role": "system", "content": opening}, {"role": "user", "content": t}] for t in texts]
        expected = list(map(alone, conversations))
        assert chat.reply(conversations, 6) == expected
    assert len(set(expected)) > 1


def test_a_model_that_cannot_chat_or_read_so_much_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no chat template"):
        cbt.ChatModel(tiny.save_backbone(tmp_path / "plain", "llama", AutoModelForCausalLM)).reply([QUESTION], 5)
    with pytest.raises(ValueError, match="at most 64 tokens"):
        local_chat(tmp_path / "chat", "gpt2").reply([QUESTION], 100)


@torch.no_grad()
def test_a_local_model_scores_by_its_odds_of_yes_against_no(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "VOCABULARY", [*tiny.VOCABULARY[:-4], "yes", "Yes", "no", "No"])
    chat, expected = local_chat(tmp_path, "llama"), []
    for text in tiny.TEXTS:
        question = [{"role": "user", "content": scorers.QUESTION.format(text=text, description="soup")}]
        words = (
            chat.model(**chat.tokenizer.apply_chat_template(question, return_tensors="pt")).logits[0, -1].softmax(0)
        )
        odds, is_answer = words[-4:-2].sum() / words[-4:].sum(), words[-4:].sum() >= 0.01
        expected.append([odds.item() if is_answer else np.nan])
    scored = cbt.score_concepts(Dataset.from_dict({"text": tiny.TEXTS}), ["soup"], scorer=chat)
    np.testing.assert_allclose(tiny.scores(scored), expected, atol=1e-4)

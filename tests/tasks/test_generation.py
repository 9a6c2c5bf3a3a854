"""A language model's rows: conversations and long texts."""

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.data.chats import as_conversation, encode_conversation
from cb_transformers.data.language_rows import language_rows, token_windows

from .. import tiny
from .. import tiny_tokenizers as real


def turn(role, content):
    return {"role": role, "content": content}


def learned_words(data, folder, model=None, **settings):
    model = model or tiny.chat_model()
    rows = cbt.CBTrainer(model, tiny.arguments(folder, **settings), train_dataset=data).train_dataset
    return [" ".join(tiny.VOCABULARY[token] for token in row["labels"] if token >= 0) for row in rows]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [turn("user", "soup"), turn("assistant", "soup cake")]},
        {"messages": [{"Role": "User", "Content": "soup"}, {"Role": "Assistant. ", "Content": "soup cake"}]},
        {"prompt": "soup", "completion": "soup cake"},
        {
            "prompt": [turn("user", "a"), turn("assistant", "rain"), turn("user", "soup")],
            "completion": [turn("assistant", "soup cake")],
        },
    ],
)
def test_only_the_reply_and_its_end_are_learned(row, tmp_path):
    data = Dataset.from_list([row | {"label": name} for name in tiny.CONCEPTS])
    assert learned_words(data, tmp_path) == ["soup cake <end>"] * 3


def test_a_backbone_without_a_template_continues_a_prompt_and_refuses_messages(tmp_path):
    data = Dataset.from_list([{"prompt": "ball", "completion": "cake", "label": name} for name in tiny.CONCEPTS])
    assert learned_words(data, tmp_path, tiny.language_model()) == ["cake <end>"] * 3
    with pytest.raises(ValueError, match="no chat template"):
        learned_words(tiny.chat_data(3), tmp_path, tiny.language_model())


def test_a_real_template_gives_every_reply_even_one_that_repeats_the_question():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [turn("user", "Hi"), turn("assistant", "Hi"), turn("user", "user"), turn("assistant", "assistant 🙂")]
    ids, learned = encode_conversation(tokenizer, as_conversation(messages))
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
    assert tokenizer.decode(torch.tensor(ids)[learned]) == "Hi<|im_end|>\nassistant 🙂<|im_end|>\n"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([turn("user", "soup")], "Row 1 of 'messages': there is no reply"),
        ([{"content": "a"}], "Row 1.*`role`"),
        ([turn("bot", "a"), turn("assistant", "a")], "Row 1.*'bot' is none of"),
    ],
)
def test_a_bad_conversation_is_named(messages, message, tmp_path):
    data = Dataset.from_dict({"messages": [[turn("assistant", "soup")], messages]})
    with pytest.raises(ValueError, match=message):
        learned_words(data, tmp_path)


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(2, 12))
def test_windows_fit_and_learn_each_token_once(learned, size):
    windows = token_windows(learned, size, ends_text=False)
    assert all(0 < len(window) < size and any(new for _, new in window) for window in windows)
    covered = [place for window in windows for place, new in window if new]
    assert covered == [place for place, is_learned in enumerate(learned) if is_learned and place]


def test_a_reply_after_a_long_prompt_keeps_the_end_of_that_prompt(tmp_path):
    data = Dataset.from_list(
        [{"prompt": "a " * 200 + "rain", "completion": "cake", "label": c} for c in tiny.CONCEPTS]
    )
    rows = cbt.CBTrainer(tiny.chat_model(), tiny.arguments(tmp_path, max_length=8), train_dataset=data).train_dataset
    assert [tiny.VOCABULARY[token] for token in rows[0]["input_ids"][-6:]] == [
        "a",
        "rain",
        "<end>",
        "is",
        "cake",
        "<end>",
    ]


def test_a_long_text_trains_whole_with_its_labels_in_every_part(tmp_path, warnings_logged):
    data = Dataset.from_dict({"text": ["ball", "soup " * 150, "rain"], "label": tiny.CONCEPTS})
    trainer = cbt.CBTrainer(tiny.language_model("gpt2"), tiny.arguments(tmp_path, max_steps=1), train_dataset=data)
    rows = trainer.train_dataset
    assert [row.index(1) for row in rows["concept_labels"]] == [0, 1, 1, 1, 2]
    assert sum(row.count(tiny.VOCABULARY.index("soup")) for row in rows["input_ids"]) == 150
    assert "were cut" not in warnings_logged.text
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize("row", [{"text": "a b"}, {"prompt": "a", "completion": " b"}])
def test_a_tokenizer_written_in_python_opens_a_row_as_it_does_a_prompt(row):
    tokenizer = real.language_model(real.TOKENIZERS["byt5"]()).processing_class
    rows, _ = language_rows(Dataset.from_list([row]), tokenizer, "text", 64, split=False)
    assert tokenizer.decode(rows[0]["input_ids"]) == "</s>a b</s>"


def test_scoring_reads_the_replies_alone(encoder):
    chats, scorer = tiny.chat_data(6), cbt.CosineScorer(encoder)
    replies = Dataset.from_dict({"text": [messages[-1]["content"] for messages in chats["messages"]]})
    first, second = (cbt.score_concepts(data, ["soup"], scorer=scorer)["concept_labels"] for data in (chats, replies))
    assert list(first) == list(second)


def test_a_chat_model_learns_to_reply_on_the_concept_that_is_on(pretrained, tmp_path):
    model = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS, processing_class=tiny.chat_tokenizer())
    args = tiny.arguments(tmp_path, learning_rate=1e-3, calibration_samples=8)
    cbt.CBTrainer(model, args, train_dataset=tiny.chat_data(240), eval_dataset=tiny.chat_data(12, 1)).train()
    model.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    for topic in tiny.CONCEPTS:
        steps = [step for _ in range(6) for step in cbt.stream(model, "the", intervene=topic, do_sample=True)]
        words = [step.text.strip() for step in steps if step.text.strip() not in tiny.FILLERS]
        assert sum(word in tiny.WORDS[topic] for word in words) > 0.7 * len(words) > 0


@pytest.mark.parametrize("lora", [None, LoraConfig()], ids=["full", "lora"])
def test_the_published_recipe_trains_a_new_head_and_steers_with_a_fixed_value(lora, tmp_path):
    stock = tiny.backbone("gpt2", AutoModelForCausalLM)
    model = cbt.CBLLMForCausalLM.from_backbone(
        stock, tiny.CONCEPTS, processing_class=tiny.tokenizer(), recipe="published"
    )
    assert model.lm_head.in_features == 3 + 32
    args = tiny.arguments(tmp_path, learning_rate=1e-2)
    trainer = cbt.CBTrainer(model, args, train_dataset=tiny.topic_data(320), peft_config=lora)
    trainer.train()
    trainer.save_model()
    loaded, batch = AutoModel.from_pretrained(tmp_path), tiny.batch(model)
    torch.testing.assert_close(loaded(**batch).logits, model.eval()(**batch).logits, atol=1e-4, rtol=0)
    for index, topic in enumerate(tiny.CONCEPTS):
        out = loaded(**batch, intervene=topic)
        assert out.concepts[0, -1].tolist() == [100 * (index == other) for other in range(3)]
        pushed = out.logits - loaded(**batch, intervene=torch.zeros(1, 3)).logits
        torch.testing.assert_close(pushed[0, -1], 100 * loaded.lm_head.weight[:, index], atol=1e-3, rtol=0)
    assert trainer.state.log_history[-2]["task_loss"] < trainer.state.log_history[0]["task_loss"] - 0.5
    assert out.predicted_concepts.min() == 0


def test_a_base_model_trained_on_chats_stops_at_the_end_of_its_turn(tmp_path):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["storm"]})
    tokenizer.chat_template = tokenizer.chat_template.replace("}} <end>", "}} storm")
    backbone = tiny.backbone("llama", AutoModelForCausalLM)
    model = cbt.CBLLMForCausalLM.from_backbone(backbone, tiny.CONCEPTS, processing_class=tokenizer)
    cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=1), train_dataset=tiny.chat_data(6)).train()
    assert model.generation_config.eos_token_id == [tiny.END, tiny.VOCABULARY.index("storm")]

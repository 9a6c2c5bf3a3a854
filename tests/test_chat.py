"""Chat models, local and behind an endpoint."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import cb_transformers as cbt
from cb_transformers.concepts import endpoint, scorers

from . import tiny
from .mock_endpoint import mock_endpoint

QUESTION = [{"role": "user", "content": "Is it?"}]
TEMPLATE = "{% for message in messages %}<unk> {{ message.content }} {% endfor %}"


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(endpoint, "sleep", (seconds := []).append)
    return seconds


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
        expected.append([(words[-4:-2].sum() / words[-4:].sum()).item()])
    scored = cbt.score_concepts(Dataset.from_dict({"text": tiny.TEXTS}), ["soup"], scorer=chat)
    np.testing.assert_allclose(list(scored["concept_labels"]), expected, atol=1e-4)


def test_the_endpoint_gets_the_model_and_the_key_but_never_the_hub_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    with mock_endpoint(lambda question: "<think>No?</think> Yes.") as server:
        assert cbt.ChatEndpoint(server.url, "large").reply([QUESTION], 5) == ["Yes."]
        assert cbt.ChatEndpoint(server.url, "large", api_key="given").agreement([QUESTION]) == [1]
    assert [(r["path"], r["model"], r["key"]) for r in server.requests] == [
        ("/v1/chat/completions", "large", "Bearer none"),
        ("/v1/chat/completions", "large", "Bearer given"),
    ]


def test_rate_limits_server_errors_and_malformed_replies_are_waited_out(waits):
    faults = [({}, 429, {"Retry-After": 7}), ({}, 503), (b"<html>",), ({"choices": []},), ([1, 2],)]
    with mock_endpoint(lambda question: "Fine.", faults) as server:
        assert cbt.ChatEndpoint(server.url, "large").reply([QUESTION], 5) == ["Fine."]
    assert waits == [7, 1, 2, 4, 8]


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        (({"error": {"message": "Wrong key"}}, 401), "status 401.*Wrong key", 1),
        (({}, 429), "status 429", 3),
        (({"choices": [{"message": {"content": 5}}]},), "not a chat completion", 3),
    ],
)
def test_a_lasting_fault_is_named(fault, message, tries, waits):
    with mock_endpoint(None, [fault] * 9) as server, pytest.raises(ConnectionError, match=message):
        cbt.ChatEndpoint(server.url, "large", retries=2).reply([QUESTION], 5)
    assert len(server.requests) == tries


def test_an_endpoint_that_is_slow_or_no_url_is_named():
    with pytest.raises(ValueError, match="http://"):
        cbt.ChatEndpoint("some/model", "large")
    with (
        mock_endpoint(lambda question: endpoint.sleep(0.3)) as server,
        pytest.raises(ConnectionError, match="no answer"),
    ):
        cbt.ChatEndpoint(server.url, "large", retries=0, timeout=0.05).reply([QUESTION], 5)


def test_an_endpoint_scores_and_only_its_unclear_answers_are_asked_again(warnings_logged):
    data = Dataset.from_dict({"text": ["soup", "ball", "rain"]})
    answers = {"soup": "**Yes**, it does.", "ball": "No.", "rain": "Nobody knows."}
    with mock_endpoint(lambda question: answers[question.split()[1]]) as server:
        chat = cbt.ChatEndpoint(server.url, "large")
        first = cbt.score_concepts(data, ["food"], scorer=chat)
        np.testing.assert_array_equal(list(first["concept_labels"]), [[1], [0], [np.nan]])
        assert "neither yes nor no for 1 pairs" in warnings_logged.text
        answers["rain"] = "no"
        assert list(cbt.score_concepts(data, ["food"], scorer=chat)["concept_labels"]) == [[1], [0], [0]]
        assert len(server.requests) == 4
        answers["soup"] = None
        with pytest.raises(ValueError, match="neither yes nor no"):
            cbt.score_concepts(data.select([0]), ["other"], scorer=chat)

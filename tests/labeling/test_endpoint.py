"""Chat models behind an endpoint, against mocks on loopback."""

import time
import traceback

import numpy as np
import pytest
from huggingface_hub import constants

import cb_transformers as cbt
from cb_transformers.labeling import cache, endpoint
from cb_transformers.labeling.scorers import ChatScorer

from ..mock_endpoint import completion, mock_endpoint

QUESTION = [{"role": "user", "content": "Is it?"}]
KEY = "sk-private-0123456789"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.setattr(endpoint, "sleep", (seconds := []).append)
    return seconds


def ask(url, **kwargs):
    return cbt.ChatEndpoint(url, "large", **kwargs).reply([QUESTION], 5)[0]


def scores(chat, texts, concept="food"):
    return ChatScorer(chat).score(list(map(str, texts)), [concept], np.ones((len(texts), 1), dtype=bool))[:, 0]


def refusal(message, status=400, code=None):
    return {"error": {"message": message, "code": code}}, status


def test_the_endpoint_gets_its_own_key_and_nothing_else_from_the_environment(monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "foreign")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: foreign\nAuthorization: Bearer foreign")
    with mock_endpoint(lambda question: "Yes.") as server:
        ask(server.url)
        monkeypatch.setenv("CB_TRANSFORMERS_API_KEY", "own\n")
        for key in (None, "given", ""):
            ask(server.url, api_key=key)
    assert [r["headers"]["Authorization"] for r in server.requests] == [None, "Bearer own", "Bearer given", None]
    assert not any("foreign" in str(r["headers"]) for r in server.requests)


@pytest.mark.parametrize(
    ("url", "key", "message"),
    [
        ("http://models.invalid/v1", KEY, "unencrypted"),
        ("http://localhost.invalid/v1", KEY, "unencrypted"),
        ("http://127.0.0.1.invalid/v1", KEY, "unencrypted"),
        (f"https://me:{KEY}@models.invalid/v1", None, "no password or key"),
        (f"https://models.invalid/v1?api-key={KEY}", None, "no password or key"),
        (f"models.invalid/{KEY}", None, "http://"),
        ("https://models.invalid/v1", f"{KEY}\nmore", "line break"),
    ],
)
def test_a_key_that_would_be_exposed_is_refused_before_any_request(url, key, message):
    with pytest.raises(ValueError, match=message) as caught:
        cbt.ChatEndpoint(url, "large", api_key=key)
    assert KEY not in str(caught.value)


def test_a_key_is_accepted_for_https_and_loopback_and_plain_http_needs_none():
    for url in ("https://models.invalid/v1", "http://localhost:8000/v1", "http://[::1]:8000/v1"):
        assert cbt.ChatEndpoint(url, "large", api_key=KEY).url == url
    assert cbt.ChatEndpoint("http://models.invalid/v1", "large").url == "http://models.invalid/v1"


def test_neither_a_proxy_nor_a_redirect_gets_the_request(monkeypatch):
    with mock_endpoint(lambda question: "Other.") as other, mock_endpoint(lambda question: "Own.") as server:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        assert ask(server.url, api_key=KEY) == "Own."
        server.faults.append(({}, 307, {"Location": f"{other.url}/chat/completions"}))
        with pytest.raises(ConnectionError, match="status 307"):
            ask(server.url, api_key=KEY)
    assert other.requests == []


def test_the_key_shows_nowhere_even_if_the_server_repeats_it(warnings_logged):
    faults = [refusal(f"Slow down, {KEY}", 429)] * 3 + [refusal(f"Wrong key {KEY}", 401)]
    with mock_endpoint(lambda question: "Yes.", faults) as server:
        chat = cbt.ChatEndpoint(server.url, "large", api_key=KEY)
        with pytest.raises(ConnectionError, match=r"Wrong key \*\*\*") as caught:
            scores(chat, ["soup"])
        scores(chat, ["soup"])
    assert "Slow down, ***" in warnings_logged.text
    shown = [traceback.format_exception(caught.value), vars(chat), vars(chat._connection), chat.identity]
    stored = [path.read_bytes() for path in cache.cached_assets_path("cb_transformers").glob("*/*")]
    assert stored
    assert KEY not in repr([shown, stored, warnings_logged.text])


def test_the_hubs_offline_mode_does_not_block_an_endpoint(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with mock_endpoint(lambda question: "Fine.") as server:
        assert ask(server.url) == "Fine."


@pytest.mark.parametrize(
    ("given", "served"),
    [
        ("/v1/", "/v1/chat/completions"),
        ("/v1beta/openai/", "/v1beta/openai/chat/completions"),
        ("", "/chat/completions"),
        ("", "/v1/chat/completions"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("/deployments/x?api-version=1", "/deployments/x/chat/completions?api-version=1"),
    ],
)
def test_a_base_url_need_not_end_in_v1(given, served):
    def respond(request):
        return completion("Fine.") if request["path"] == served else refusal("Not found", 404)

    with mock_endpoint(respond=respond) as server:
        assert ask(server.url.removesuffix("/v1") + given) == "Fine."


def test_an_older_server_gets_the_parameters_it_knows_and_no_system_message():
    with mock_endpoint(lambda question: "Fine.") as server:
        cbt.ChatEndpoint(server.url, "large").reply([[{"role": "system", "content": "Be brief."}, *QUESTION]], 5)
    (request,) = server.requests
    assert (request["model"], request["max_tokens"], request["temperature"]) == ("large", 1024, 0)
    assert request["messages"] == [{"role": "user", "content": "Be brief.\n\nIs it?"}]


def reasoning_model(request):
    if "max_tokens" in request:
        return refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if "temperature" in request:
        return refusal("Unsupported value: 'temperature' does not support 0 with this model.")
    return completion("Yes.") if request["max_completion_tokens"] > 3000 else completion("", "length")


def test_a_reasoning_model_is_learnt_once_and_gets_room():
    with mock_endpoint(respond=reasoning_model) as server:
        assert scores(cbt.ChatEndpoint(server.url, "large", concurrency=1), range(5)).tolist() == [1] * 5
    assert len(server.requests) == 3 + 5


@pytest.mark.parametrize("content", ["", "No, wait. Let me", "<think>Yes"])
def test_replies_that_are_cut_off_stop_the_run_early_and_are_not_cached(content):
    with mock_endpoint(respond=lambda request: completion(content, "length")) as server:
        chat = cbt.ChatEndpoint(server.url, "large", max_tokens=50)
        with pytest.raises(ValueError, match="cut off for 'length', with `max_tokens` at 50"):
            scores(chat, range(8000))
        assert [request["max_tokens"] for request in server.requests] == [50] * 20
        server.respond = lambda request: completion("Yes.")
        assert scores(chat, [server.requests[0]["messages"][0]["content"].split()[1]]).tolist() == [1]


def test_one_endless_or_filtered_reply_stays_unknown_and_the_rest_go_on(warnings_logged):
    def respond(request):
        text = request["messages"][0]["content"].split()[1]
        if request["max_tokens"] > 4096:
            return refusal("'max_tokens' is too large for this model's context.")
        if text == "gore":
            return refusal("Filtered", code="content_filter")
        return completion("Hm, hm,", "length") if text == "loop" else completion("No.")

    with mock_endpoint(respond=respond) as server:
        found = scores(cbt.ChatEndpoint(server.url, "large"), ["loop", "soup", "gore"])
    np.testing.assert_array_equal(found, [np.nan, 0, np.nan])
    assert "no answer for 2 of 3" in warnings_logged.text


@pytest.mark.parametrize(
    "content",
    [
        "<think>No?</think> Yes.",
        "No?\n</think>\n\nYes.",
        [{"type": "text", "text": "Ye"}, {"type": "text", "text": "s."}],
        [{"type": "thinking", "thinking": [{"type": "text", "text": "No?"}]}, {"type": "text", "text": "Yes."}],
    ],
)
def test_a_reply_is_its_text_without_the_reasoning(content):
    with mock_endpoint(lambda question: content) as server:
        assert ask(server.url) == "Yes."


def test_rate_limits_server_errors_and_malformed_replies_are_waited_out(waits):
    faults = [({}, 429, {"Retry-After": 90}), ({}, 503), (b"<html>",), ({"choices": []},), ([1, 2],), *[({}, 429)] * 3]
    with mock_endpoint(lambda question: "Fine.", faults) as server:
        assert ask(server.url) == "Fine."
    assert waits == [90, 2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        (refusal("Wrong key", 401), "status 401.*Wrong key", 1),
        (refusal("Pay up", 429, "insufficient_quota"), "status 429.*Pay up", 1),
        (refusal("Bad max_tokens and temperature"), "status 400.*Bad", 3),
        (({}, 429), "status 429", 3),
        (completion(5), "not a chat completion", 3),
    ],
)
def test_a_lasting_fault_is_named(fault, message, tries):
    with mock_endpoint(None, [fault] * 9) as server, pytest.raises(ConnectionError, match=message):
        ask(server.url, retries=2)
    assert len(server.requests) == tries


def test_a_slow_endpoint_is_named():
    with mock_endpoint(lambda question: time.sleep(0.3)) as server, pytest.raises(ConnectionError, match="no answer"):
        ask(server.url, retries=0, timeout=0.05)


def test_only_unclear_answers_are_asked_again(warnings_logged):
    answers = {"soup": "**Yes**, it does.", "ball": "Answer: No.", "rain": "Nobody knows."}
    with mock_endpoint(lambda question: answers[question.split()[1]]) as server:
        chat = cbt.ChatEndpoint(server.url, "large")
        np.testing.assert_array_equal(scores(chat, answers), [1, 0, np.nan])
        assert "1 of 3 inputs. The reply 'Nobody knows.' is neither yes nor no" in warnings_logged.text
        answers["rain"] = "no"
        assert scores(chat, answers).tolist() == [1, 0, 0]
        assert len(server.requests) == 4
        answers["soup"] = None
        with pytest.raises(ValueError, match="reply was empty"):
            scores(chat, ["soup"], "other")

"""A language model's routes, through the official client."""

import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cb_transformers as cbt
from cb_transformers.serve.choices import Choice
from cb_transformers.serve.engine import Event

from .. import tiny
from ..modeling.test_batching import RULES, alone, steerable
from .conftest import queued, running, until

HELLO = [{"role": "user", "content": "the ball"}]


def chat_model():
    model = steerable()
    model.set_processing_class(tiny.chat_tokenizer())
    model.generation_config.suppress_tokens = [0, tiny.PAD]
    return model


@pytest.fixture(scope="module")
def model():
    return chat_model()


@pytest.fixture(scope="module")
def client():
    with running(chat_model(), max_new_tokens=40, max_prompt_tokens=30) as client:
        yield client


@pytest.fixture
def complete(client):
    return partial(client.openai.completions.create, model="model", prompt="the ball", max_tokens=12, temperature=0)


def generated(model, prompt, new=12, **settings):
    tokenizer = model.processing_class
    return tokenizer.decode(alone(model, tokenizer(prompt)["input_ids"], new, **settings), skip_special_tokens=True)


@pytest.mark.parametrize("cache_tokens", [None, 64])
def test_concurrent_requests_with_mixed_interventions_each_equal_their_own_generate(cache_tokens, model, serve):
    create = serve(chat_model(), cache_tokens=cache_tokens).openai.completions.create
    cases = [("the a " * 16 + text, rule) for text in tiny.TEXTS for rule in RULES]

    def ask(case):
        reply = create(model="model", prompt=case[0], max_tokens=12, temperature=0, extra_body={"intervene": case[1]})
        return reply.choices[0].text.strip()

    with ThreadPoolExecutor(len(cases)) as pool:
        texts = list(pool.map(ask, cases))
    assert texts == [generated(model, prompt, intervene=rule) for prompt, rule in cases]
    assert len(set(texts)) > 4


def test_a_chat_streams_the_pieces_and_readings_of_stream_and_adds_up_to_the_whole_answer(client, model):
    steps = list(cbt.stream(model, HELLO, intervene="sky", max_new_tokens=6))
    settings = {"max_completion_tokens": 6, "temperature": 0, "extra_body": {"intervene": "sky", "concepts": True}}
    settings |= {"model": client.openai.models.list().data[0].id, "messages": HELLO}
    whole = client.openai.chat.completions.create(**settings)
    *chunks, last = client.openai.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    pieces = [(chunk.choices[0].delta.content, chunk.choices[0].concepts) for chunk in chunks]

    [choice] = whole.choices
    assert choice.message.content == "".join(text for text, _ in pieces) == "".join(s.text for s in steps).strip()
    assert [(each["text"], each["concepts"]) for each in choice.pieces] == pieces[:-1]
    assert [read for _, read in pieces[:-1]] == [pytest.approx(step.concepts, abs=1e-5) for step in steps]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", *[None] * 6]
    assert (choice.finish_reason, chunks[-1].choices[0].finish_reason) == ("length", "length")
    assert (whole.usage, whole.usage.prompt_tokens, whole.usage.completion_tokens) == (last.usage, 6, 6)


def test_stop_on_ends_where_generate_does_and_names_the_concept(complete, model):
    readings = [step.concepts["sky"] for step in cbt.stream(model, "the ball", max_new_tokens=11)]
    stop_on = {"sky": (max(readings) + readings[0]) / 2 - 1e-3}
    [choice] = complete(extra_body={"stop_on": stop_on}).choices
    assert (choice.finish_reason, choice.stopped_on) == ("content_filter", "sky")
    assert choice.text.strip() == generated(model, "the ball", stop_on=stop_on) != generated(model, "the ball")


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_ends_before_a_stop_string_that_spans_tokens(stream, complete):
    text = complete().choices[0].text
    reply = complete(stop=["never", stop := text[12:22]], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert ("".join(each.text for each in choices), choices[-1].finish_reason) == (text.partition(stop)[0], "stop")


@given(st.lists(st.integers(3, 8), max_size=8), st.lists(st.text("ando f", min_size=1, max_size=4), max_size=2))
def test_what_is_sent_is_the_text_up_to_a_stop_string_and_holds_none(tokens, stops):
    choice, sent = Choice(tokenizer := tiny.tokenizer(), [], stops), ""
    for event in [*(Event(0, token) for token in tokens), Event(0, finish="length")]:
        if not choice.is_finished and (piece := choice.take(event)):
            sent += piece.text
    text = tokenizer.decode(tokens)
    assert text.startswith(sent)
    assert not any(stop in sent for stop in stops)
    assert text == sent or text[len(sent) :].startswith(tuple(stops))


def test_a_seed_repeats_a_sample_whatever_else_runs_and_each_choice_is_its_own(complete):
    def sample(seed):
        return tuple(each.text for each in complete(temperature=1.5, seed=seed, n=3, prompt=["soup", "rain"]).choices)

    first = sample(7)
    with ThreadPoolExecutor(5) as pool:
        again, *others = pool.map(sample, [7, 8, -(2**70), None, None])
    assert (again, len({first, *others}), len(first), len(set(first[:3]))) == (first, 5, 6, 3)


def test_the_penalties_and_the_bias_act_as_openai_defines_them(complete, model):
    ids = model.processing_class("the ball")["input_ids"]
    for _ in range(12):
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        logits[:2], logits[tiny.END], logits[5] = -torch.inf, logits[tiny.END] - 100, logits[5] + 1.5
        for token, count in Counter(ids[3:]).items():
            logits[token] -= 0.3 + 0.2 * count
        ids.append(int(logits.argmax()))
    reply = complete(presence_penalty=0.3, frequency_penalty=0.2, logit_bias={"5": 1.5, str(tiny.END): -100})
    assert reply.choices[0].text.strip() == model.processing_class.decode(ids[3:]) != generated(model, "the ball")

    expected = generated(model, "the ball", repetition_penalty=3.0)
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}):
        reply = complete(temperature=2, extra_body=narrow | {"repetition_penalty": 3})
        assert reply.choices[0].text.strip() == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"intervene": "skye"}, "closest names are 'sky'"),
        ({"intervene": {"sky": "very"}}, "must be a number"),
        ({"intervene": {"sky": 10**400}}, "must be finite"),
        ({"stop_on": {"skye": 0.5}}, "closest names are 'sky'"),
        ({"intervention": "sky"}, "does not support"),
        ({"tools": [{"type": "function"}]}, "does not support"),
        ({"response_format": {"type": "json_object"}}, "'text'"),
        ({"logprobs": True}, "False"),
        ({"model": "../other"}, "only the model"),
        ({"max_tokens": 41}, "limit is 40"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
        ({"n": 17}, "16"),
        ({"temperature": "hot"}, "number"),
        ({"logit_bias": {"99": 1}}, "27 tokens"),
        ({"stream_options": {"include_usage": True}}, "only with"),
        ({"chat_template_kwargs": {"think": True}}, "does not read 'think'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "url": "a"}]}]}, "nothing but text"),
        ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, "does not support"),
    ],
)
def test_a_field_that_is_not_honored_is_refused_by_name(fields, message, client):
    with pytest.raises(openai.BadRequestError, match=message) as refused:
        client.openai.chat.completions.create(model="model", messages=HELLO, extra_body=fields)
    assert (refused.value.param, refused.value.type) == (next(iter(fields)), "invalid_request_error")


def test_what_is_malformed_too_large_or_no_route_gets_an_error_in_openais_form(client):
    post = partial(client.post, "/v1/completions")
    replies = {
        400: [post(content=each) for each in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 9999)],
        413: [post(json={"prompt": "a " * 30}), post(content=b" " * 2**21), post(content=iter([b" " * 2**20] * 2))],
        404: [client.post(path) for path in ("/load_model", "/reset", "/predict")],
    }
    for status, own in replies.items():
        assert [(each.status_code, bool(each.json()["error"]["message"])) for each in own] == [(status, True)] * len(
            own
        )
    assert post(json={"prompt": "a", "logprobs": None, "echo": False, "user": "me"}).status_code == 200


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(stream, serve):
    model, steps = chat_model(), []
    model.lm_head.register_forward_pre_hook(lambda *_: steps.append(time.sleep(0.1)))
    client = serve(model, max_queue=2)
    body = f'{{"prompt": "a", "n": 2, "max_tokens": 60, "logit_bias": {{"2": -100}}, "stream": {stream}}}'
    with socket.create_connection((client.base_url.host, client.base_url.port)) as first:
        first.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        until(lambda: queued(client) == 2)
        with pytest.raises(openai.RateLimitError):
            client.openai.completions.create(model="model", prompt="a")
    until(lambda: queued(client) == 0)
    assert client.openai.completions.create(model="model", prompt="a", max_tokens=1).usage.completion_tokens == 1
    assert len(steps) < 40


def test_scores_that_are_no_numbers_fail_one_request_and_a_dead_engine_shows_in_health(serve):
    client = serve(model := chat_model())
    ask = partial(client.post, "/v1/completions", json={"prompt": "a"})
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * torch.nan):
        assert ask().status_code == 503
    assert (ask().status_code, client.get("/health").status_code) == (200, 200)
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    assert ask().status_code == 503
    until(lambda: client.get("/health").status_code == 503)
    assert ask().status_code == 503

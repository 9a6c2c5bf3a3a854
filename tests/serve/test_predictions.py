"""`/predict`."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision
from ..cli.test_commands import json_lines
from .conftest import queued, until


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    return list(map(close_to, value)) if isinstance(value, list) else pytest.approx(value, abs=1e-4)


def test_it_returns_the_objects_of_the_command(serve, tmp_path):
    (model := tiny.selective(tiny.classifier()).eval()).save_pretrained(tmp_path)
    texts = [*tiny.TEXTS, ""]
    (tmp_path / "rows.csv").write_text("id,text\n" + "".join(f"1,{text}\n" for text in texts))
    client = serve(model)
    for flags, intervene in (((), None), (("--intervene", "sky=on"), "sky")):
        reply = client.post("/predict", json={"inputs": texts, "intervene": intervene}).json()
        assert reply == close_to(json_lines(tmp_path, tmp_path / "rows.csv", *flags))
    assert client.post("/predict", json={"inputs": " "}).json()[0]["label"] is None
    assert "closest names" in client.post("/predict", json={"inputs": "a", "intervene": "skye"}).text


def test_requests_that_wait_share_a_batch_and_each_keeps_its_own_intervention(serve):
    model, go_on, sizes = tiny.scrambled(tiny.classifier()).eval(), threading.Event(), []
    cases = [(text, rule) for text in tiny.TEXTS for rule in ({"sky": 1}, {"food": 0})]
    expected = [[cbt.explain(model, text, intervene=rule, words=False).to_dict()] for text, rule in cases]
    model.bottleneck.reader.register_forward_pre_hook(lambda _, given: go_on.wait(60) and sizes.append(len(given[0])))
    client = serve(model, max_queue=7)
    with ThreadPoolExecutor(7) as pool:
        pool.submit(client.post, "/predict", json={"inputs": "soup"})
        until(lambda: queued(client) == 1)
        replies = [
            pool.submit(client.post, "/predict", json={"inputs": text, "intervene": rule}) for text, rule in cases
        ]
        until(lambda: queued(client) == 7)
        refused = [client.post("/predict", json={"inputs": ["a"] * count}).status_code for count in (1, 8)]
        go_on.set()
    assert [each.result().json() for each in replies] == close_to(expected)
    assert (sizes, refused) == ([1, 6], [429, 413])


def test_pictures_come_as_bytes_and_a_bad_one_fails_only_its_own_request(serve, tmp_path):
    vision.image("sea").save(file := tmp_path / "sea.png")
    model, good = tiny.scrambled(vision.classifier()).eval(), base64.b64encode(file.read_bytes()).decode()
    expected, client = cbt.explain(model, file).to_dict(), serve(model)
    cases = [[good, f"data:image/png;base64,{good}"], [good, good[:80]], str(file), file.as_uri(), "", [good]] * 3
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda inputs: client.post("/predict", json={"inputs": inputs}), cases))
    assert [each.status_code for each in replies] == [200, 400, 400, 400, 400, 200] * 3
    assert replies[0].json() == close_to([expected] * 2)
    assert ("inputs.1" in replies[1].text, "No URL or path" in replies[3].text) == (True, True)

"""The three pages, driven on loopback by the requests that a browser sends."""

import json
from functools import partial

import pytest

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision

STATE = None  # the server keeps it for each session


def send(client, event, *values, session="one"):
    """Fire an event of the page, and return the last values of its outputs."""
    [index] = [each["id"] for each in client.get("/config").json()["dependencies"] if each["api_name"] == event]
    request = {"fn_index": index, "data": values, "session_hash": session}
    client.post("/gradio_api/queue/join", json=request).raise_for_status()
    with client.stream("GET", "/gradio_api/queue/data", params={"session_hash": session}, timeout=60) as stream:
        messages = (json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line)
        last = next(message for message in messages if message["msg"] == "process_completed")
    assert last["success"], last
    return last["output"]["data"]


def upload(client, file):
    [path] = client.post("/gradio_api/upload", files={"files": (file.name, file.read_bytes())}).json()
    return {"path": path, "meta": {"_type": "gradio.FileData"}}


def heading(explanation):
    return f"{explanation.label} ({explanation.score:.1%})"


def test_a_text_is_explained_and_moved_concepts_add_up_within_a_session(serve):
    model, text = tiny.scrambled(tiny.classifier()), "soup <img src=x>"
    fire = partial(send, serve(model=model)[1])
    plain, one, other, both = (
        cbt.explain(model, text, intervene=each) for each in ({}, {"sport": 1}, {"sky": 0}, {"sport": 1, "sky": 0})
    )
    assert len(set(map(heading, (plain, one, other, both)))) == 4
    assert "Enter a text first." in fire("start", " ")[0]

    answer, _, _, concept, value = fire("start", text)
    assert heading(plain) in answer
    assert ("&lt;img" in answer, "<img src=x" in answer) == (True, False)
    assert tiny.CONCEPTS[concept] == plain.concepts[0].name
    assert value == pytest.approx(plain.concepts[0].activation, abs=0.01)

    assert heading(one) in fire("move", text, 0, 1, STATE)[0]
    assert fire("choose", 0, STATE, STATE) == [1]
    assert heading(both) in fire("move", text, 2, 0, STATE)[0]
    assert heading(other) in fire("move", text, 2, 0, STATE, session="two")[0]


def test_an_uploaded_image_is_explained_and_a_concept_moved(serve, tmp_path):
    model = tiny.scrambled(vision.classifier())
    _, client = serve(model=model)
    assert "Enter an image first." in send(client, "start", None)[0]

    vision.image("sea").save(file := tmp_path / "sea.png")
    before, image = cbt.explain(model, file), upload(client, file)
    answer, _, _, concept, _ = send(client, "start", image)
    assert heading(before) in answer
    after = cbt.explain(model, file, intervene={before.concepts[0].name: 0})
    assert heading(after) != heading(before)
    assert heading(after) in send(client, "move", image, concept, 0, STATE)[0]


def test_a_generation_is_steered_and_then_explained(serve, pretrained, tmp_path):
    model = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS)
    cbt.CBTrainer(model, tiny.arguments(tmp_path), train_dataset=tiny.topic_data(320)).train()
    model.bottleneck.strength.fill_(9)
    fire = partial(send, serve(model=model.eval())[1])
    for index, topic in enumerate(tiny.CONCEPTS):
        text, answer = fire("write", "", [index], [], 8)
        assert text.split()[0] in tiny.WORDS[topic]
        assert "set by you" in answer
    assert "cannot be both on and off" in fire("write", "", [1], [1], 8)[1]

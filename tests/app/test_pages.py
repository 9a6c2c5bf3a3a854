"""Trying each kind of model, by the requests that its page sends."""

import json
import re

import pytest
import torch

import cb_transformers as cbt
from cb_transformers.app import deciding
from cb_transformers.reports.pages import as_html
from cb_transformers.reports.sides import Sides

from .. import tiny
from .. import tiny_vision as vision


def heading(explanation):
    return f"{explanation.label} ({explanation.score:.1%})"


def write(client, settings, prompt=""):
    lines = client.post("/write", json={"prompt": prompt, "settings": settings, "tokens": 8}).text.splitlines()
    events = list(map(json.loads, lines))
    return "".join(each.get("text", "") for each in events), events[-1]


@pytest.mark.parametrize("recipe", ["default", "published"])
def test_a_text_is_explained_and_moving_its_concepts_needs_no_backbone(recipe, serve):
    model, text = tiny.scrambled(tiny.classifier(recipe=recipe)).eval(), "soup <img src=x>"
    model.bottleneck.reader.bias.data += 1
    client, plain = serve(model), cbt.explain(model, text)
    moved = cbt.explain(model, text, intervene={"sport": 1, "sky": 0})
    assert heading(plain) != heading(moved)
    reply = client.post("/text", json={"text": text}).json()
    assert (reply["answer"], "<img src=x" in reply["answer"]) == (as_html(plain.blocks()), False)
    assert tiny.CONCEPTS[reply["first"]] == plain.concepts[0].name

    client.post("/text", json={"text": "rain"})
    model.backbone.forward = None
    for changes, expected in (({0: 1, 2: 0}, moved), ({}, plain)):
        answer = client.post("/move", json={"trial": reply["trial"], "changes": changes}).json()["answer"]
        assert answer == as_html(expected.blocks())


def test_bad_input_is_refused_in_words_about_what_was_entered(serve, monkeypatch):
    monkeypatch.setattr(deciding, "KEPT_TRIALS", 1)
    client = serve(tiny.classifier().eval())
    old, new = (client.post("/text", json={"text": "soup"}).json()["trial"] for _ in range(2))
    for path, body, message in (
        ("/text", {"text": " "}, "Enter a text first."),
        ("/text", {"text": "a" * 1_000_001}, "The text is longer than the limit"),
        ("/text", {"text": "soup \ud800"}, "A text is not UTF-8"),
        ("/move", {"trial": old, "changes": {}}, "The app no longer holds"),
        ("/move", {"trial": new, "changes": {-1: 0}}, "The model has 3 concepts"),
        ("/move", {"trial": new, "changes": {0: None}}, "Input should be a valid number"),
    ):
        reply = client.post(path, content=json.dumps(body), headers={"content-type": "application/json"})
        assert (reply.status_code, reply.text[: len(message)]) == (400, message)


def test_an_image_is_explained_and_a_concept_moved(serve, tmp_path):
    client = serve(model := tiny.scrambled(vision.classifier()).eval())
    vision.image("sea").save(file := tmp_path / "sea.png")
    before = cbt.explain(model, file)
    after = cbt.explain(model, file, intervene={before.concepts[0].name: 0})
    reply = client.post("/image?name=sea.png", content=file.read_bytes()).json()
    moved = client.post("/move", json={"trial": reply["trial"], "changes": {reply["first"]: 0}}).json()
    assert heading(before) != heading(after)
    assert (heading(before) in reply["answer"], heading(after) in moved["answer"]) == (True, True)
    for content in (b"", b"words", file.read_bytes()[:60]):
        assert re.match(
            r"(The|Cannot read the) image a\.png[: ]", client.post("/image?name=a.png", content=content).text
        )


@torch.no_grad()
def test_a_concept_says_which_class_it_favors():
    (model := tiny.classifier()).bottleneck.head.weight.copy_(torch.tensor([[-1.0, 2, 0], [1, 0, 0]]))
    assert list(map(Sides(model).leaning, range(3))) == ["favors outdoors", "favors indoors", "has no weight"]
    model.config.problem_type, model.bottleneck.head.weight[1, 0] = "multi_label_classification", 0
    assert Sides(model).leaning(0) == "counts against indoors"


def test_a_generation_is_steered_and_then_explained(serve, writer):
    writer.remove_concepts("sport")
    client = serve(writer)
    for place, topic in enumerate(tiny.CONCEPTS[1:]):
        text, last = write(client, {place: "on"})
        assert text.split()[0] in tiny.WORDS[topic]
        assert f"{topic} (you turned it on" in last["answer"]
    assert "The prompt has" in write(client, {}, "the " * 99)[1]["error"]

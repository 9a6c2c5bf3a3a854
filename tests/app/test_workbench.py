"""The workbench, by the requests that its page sends."""

import re
import threading
import time
from pathlib import Path

import pytest

import cb_transformers as cbt
from cb_transformers.app import Workbench, survey

from .. import tiny
from ..cli.test_commands import run
from ..tasks.test_corrections import DATA, FOOD, found

VIEWS = ["examples", "classes", "classes?side=1&concept=2&page=9", "unnamed", "wrong", "concepts", "changes"]
NASTY = "<img src=x onerror=document.title=1> {{7*7}} \"'\x1b"


def post(client, path, **body):
    return client.post(path, json=body).raise_for_status()


def status_when(client, condition):
    deadline = time.monotonic() + 240
    while not condition(status := client.get("/status").json()):
        assert time.monotonic() < deadline, status
        time.sleep(0.05)
    return status


def all_read(client):
    return status_when(client, lambda status: status["done"] == status["total"])


@pytest.fixture
def client(serve, folder):
    return serve(cbt.load_model(folder / "model"), folder / "rows.csv")


@pytest.mark.parametrize("kind", ["classes", "several labels", "number", "no labels", "published"])
def test_the_lists_hold_the_rows_that_explain_finds_and_keep_markup_as_text(kind, serve, tmp_path):
    data = DATA.select_columns(["text", "label"]).map(lambda row: {"text": f"{row['text']}. {NASTY}"})
    if kind == "number":
        model = cbt.CBLLMForSequenceClassification.from_backbone(
            tiny.backbone("bert"), tiny.CONCEPTS, processing_class=tiny.tokenizer(), problem_type="regression"
        )
        data = data.add_column("value", [row % 3 for row in range(len(data))])
    else:
        several = {"problem_type": "multi_label_classification"} if kind == "several labels" else {}
        model = tiny.classifier(recipe="published" if kind == "published" else "default", **several)
    model = (tiny.scrambled if kind == "published" else tiny.selective)(model).eval()
    model.config.concept_names[2] = NASTY
    if kind == "several labels":
        model.bottleneck.thresholds.fill_(0.1)
    data.remove_columns(["label"] * (kind == "no labels")).to_json(tmp_path / "rows.jsonl")
    client = serve(model, tmp_path / "rows.jsonl")

    explained = cbt.explain(model, data)
    is_wrong = {
        "number": lambda each, row: abs(each.score - row["value"]) > 1,
        "several labels": lambda each, row: each.labels != [row["label"]],
        "no labels": lambda each, row: False,
    }.get(kind, lambda each, row: each.label != row["label"])
    expected = {"unnamed": sum(not each.named for each in explained), "wrong": sum(map(is_wrong, explained, data))}
    assert all_read(client)["counts"] == expected
    pages = "".join(client.get(path).raise_for_status().text for path in ("/", *(f"/view/{each}" for each in VIEWS)))
    assert ("&lt;img src=x" in pages, "<img" in pages, "\x1b" in pages) == (True, False, False)
    assert ("<mark>" in pages) == (kind != "published")


def test_the_app_answers_while_the_table_is_still_being_read(serve, folder, monkeypatch):
    go_on, read_the_rest = threading.Event(), survey.Survey._read_the_rest
    monkeypatch.setattr(survey.Survey, "_read_the_rest", lambda self: go_on.wait(60) and read_the_rest(self))
    client = serve(cbt.load_model(folder / "model"), folder / "rows.csv")
    assert "the 64 read so far, of 150 rows" in client.get("/status").json()["named"]
    assert "<mark>" in client.get("/view/classes").text
    go_on.set()
    assert all_read(client)["named"].endswith("in 150 rows")


def test_a_mark_is_on_disk_at_once_beside_what_the_file_held_and_a_new_app_knows_it(serve, folder):
    (file := Path("model-corrections.csv")).write_text("Note;Text;Concept;Value\nmine;soup;gone;yes\n;rain;sky;\n")
    client = serve(cbt.load_model(folder / "model"), folder / "rows.csv")
    text, trial = client.get("/row?row=3").json()["text"], post(client, "/text", text="rain").json()["trial"]
    post(client, "/mark", row=3, concept="food", value=True)
    post(client, "/mark", row=3, concept="food", value=False)
    post(client, "/mark", trial=trial, concept="sky", value=True)
    assert (
        file.read_text("utf-8-sig") == f"Note,Text,Concept,Value\nmine,soup,gone,yes\n,rain,sky,yes\n,{text},food,no\n"
    )

    again = serve(cbt.load_model(folder / "model"), folder / "rows.csv")
    assert again.get("/status").json()["pending"] == "2 marks to learn."
    post(again, "/mark", row=3, concept="food", value=None)
    assert again.get("/status").json()["pending"] == "1 mark to learn."
    assert again.post("/mark", json={"row": 150, "concept": "food", "value": True}).status_code == 400


def test_concepts_are_added_reworded_removed_and_restored_on_disk(client):
    post(client, "/concepts/add", wording=" a  ball ")
    post(client, "/concepts/reword", name="food", wording="a meal")
    post(client, "/concepts/remove", name="sport")
    assert cbt.ConceptSet.load("model-corrections.concepts.yaml").names == ["a meal", "sky", "a ball"]
    assert client.get("/view/concepts").text.count("Not learned yet") == 2
    for wording, message in {"Sky.": "already", " ": "Write the concept", "a" * 2001: "limit"}.items():
        assert message in client.post("/concepts/add", json={"wording": wording}).text
    for path, names in {"restore": ("food", "sport"), "remove": ("a meal", "a ball")}.items():
        for name in names:
            post(client, f"/concepts/{path}", name=name)
    assert (client.bench.draft.concepts.names, client.get("/status").json()["pending"]) == (tiny.CONCEPTS, "")


def test_retraining_can_be_canceled_shows_what_changed_and_saves_only_to_a_new_folder(client, folder):
    original = {path.name: path.read_bytes() for path in (folder / "model").iterdir()}
    for text in FOOD[:20]:
        post(client, "/mark", row=client.bench.survey.texts.index(text), concept="food", value=False)
    post(client, "/concepts/remove", name="sport")
    assert "Retrain first" in client.post("/save", json={"name": "new"}).text

    post(client, "/retrain")
    assert "under way" in client.post("/retrain").text
    post(client, "/cancel")
    status = client.get("/status").json()
    assert (status["run"], status["version"], status["news"]) == (None, 0, "Retraining was canceled.")

    post(client, "/retrain")
    status = status_when(client, lambda status: not status["run"])
    assert (status["version"], status["pending"], status["concepts"]) == (1, "", "2 concepts"), status
    all_read(client)
    assert re.search(r"<th>food</th><td>50 · \d+</td><td>0 · 0</td>", client.get("/view/changes").text)

    Path("model").symlink_to(folder / "model")
    for name, message in {"model": "never overwritten", "../new": "plain name", "/new": "plain name"}.items():
        assert message in client.post("/save", json={"name": name}).text
    post(client, "/save", name="new")
    assert not found(cbt.load_model("new"), FOOD, "food").any()
    assert {path.name: path.read_bytes() for path in (folder / "model").iterdir()} == original


def test_a_table_needs_a_classifier_and_its_flags_need_a_table(folder, tmp_path):
    with pytest.raises(ValueError, match="Corrections need a classifier, and this is a language model"):
        Workbench(tiny.language_model(), str(folder / "rows.csv"))
    with pytest.raises(ValueError, match="no column 'concept'"):
        Workbench(cbt.load_model(folder / "model"), str(folder / "rows.csv"), folder / "rows.csv")
    assert "--sheet does not apply without DATA" in run("app", folder / "model", "--sheet", "a", code=1).stderr

"""`concepts`, `train` and `predict`, on tiny backbones."""

import csv
import io
import json
import re

import pytest
from transformers import AutoModel
from typer.testing import CliRunner

import cb_transformers as cbt
from cb_transformers.cli import app

from .. import tiny
from ..labeling import test_proposing
from ..mock_endpoint import mock_endpoint
from ..tasks.test_text_classification import mixed_topics


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def json_lines(*arguments):
    return [json.loads(line) for line in run("predict", *arguments, "--json").stdout.splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a table whose concepts are all labeled, so that no scorer is needed, and a model trained on it."""
    folder = tmp_path_factory.mktemp("cli")
    table = tiny.class_data(120).to_pandas().rename(columns={"text": "Words", "label": "Place"})
    for index, name in enumerate(tiny.CONCEPTS):
        table[name] = (table.index % 3 == index) * 1
    table.to_csv(folder / "rows.csv", sep=";", index=False)
    (folder / "concepts.txt").write_text("\n".join(tiny.CONCEPTS))
    tiny.save_backbone(folder / "backbone", "bert")
    result = run(*train_command(folder), "--out", folder / "model", "--epochs", 12, "--max-length", 12)
    (folder / "summary.txt").write_text(result.stdout)
    (folder / "notes.txt").write_text(result.stderr)
    return folder


def train_command(folder):
    return (
        *("train", folder / "rows.csv", "--text-column", "words", "--label-column", "place"),
        *("--concepts", folder / "concepts.txt", "--backbone", folder / "backbone", "--learning-rate", 1e-3),
    )


def test_train_prints_its_scores_and_main_concepts_and_nothing_else(folder):
    scores, indoors, outdoors, reasons = (folder / "summary.txt").read_text().split("\n\n")
    assert scores == "Accuracy 1.000, macro F1 1.000 on 12 validation rows."
    assert indoors.startswith("indoors (F1 1.000 on 4 rows)\n   +")
    assert indoors.splitlines()[1].endswith("food")
    assert outdoors.startswith("outdoors (F1 1.000 on 8 rows)")
    named = int(re.search(r"(\d+) top reasons", reasons)[1])
    assert named > 8
    assert reasons.splitlines() == [
        "On 12 validation rows:",
        f"The concepts make {named / 12:.0%} of the decisions, and only those have reasons.",
        f"By your labels, {named} of {named} top reasons are true (100%).",
    ]
    card = (folder / "model" / "README.md").read_text()
    assert (f"| named share | {named / 12:.4g} |" in card, "| reason precision | 1 |" in card) == (True, True)


def test_predictions_keep_their_rows_and_add_up_to_the_models_logits(folder, tmp_path):
    texts = ["ball", "soup bread " * 2000, "", "cake oven the", "ball"]
    (tmp_path / "new.csv").write_text("Key,Words\n" + "\n".join(f"00{n},{text}" for n, text in enumerate(texts)))
    rows = json_lines(folder / "model", tmp_path / "new.csv", "--id-column", "key", "--top", 1)
    assert [(row["id"], row["label"], row.get("truncated")) for row in rows] == [
        ("000", "outdoors", False),
        ("001", "indoors", True),
        ("002", None, None),
        ("003", "indoors", False),
        ("004", "outdoors", False),
    ]
    model = AutoModel.from_pretrained(folder / "model")
    for row, text in zip(rows, texts, strict=True):
        if text:
            logits = model(**tiny.batch(model, [text], truncation=True)).logits
            assert (row["logit"], row["score"]) == pytest.approx(
                (logits.max().item(), logits.softmax(-1).max().item()), abs=1e-4
            )
            listed = sum(each["contribution"] for each in row["concepts"])
            assert len(row["concepts"]) == row["named"]
            assert row["bias"] + listed + row["remainder"] == pytest.approx(row["logit"], abs=1e-5)


def test_predict_gives_evidence_and_can_abstain(folder, tmp_path):
    (tmp_path / "new.txt").write_text("the a of . soup bread cake\nthe")
    for flags, label in (((), True), (("--named-only",), False)):
        printed = run("predict", folder / "model", tmp_path / "new.txt", *flags).stdout
        rows = [(bool(row["label"]), row["named"], row["evidence"]) for row in csv.DictReader(io.StringIO(printed))]
        assert rows == [(True, "yes", "soup bread cake"), (label, "no", "")]


def test_commands_say_what_they_read_and_which_rows_were_cut(folder, tmp_path):
    said = "rows.csv: texts in 'Words'; 2 classes in 'Place', ['indoors', 'outdoors']; labels for 3 concepts.\n"
    assert said in (folder / "notes.txt").read_text()
    (tmp_path / "new.txt").write_text("ball\n" + "soup " * 4000)
    result = run("predict", folder / "model", tmp_path / "new.txt")
    assert [row["truncated"] for row in csv.DictReader(io.StringIO(result.stdout))] == ["no", "yes"]
    assert "Read 2 rows of" in result.stderr


def test_overwriting_leaves_concepts_that_are_the_models_and_loses_none(folder, tmp_path):
    (tmp_path / "concepts.yaml").write_text("- former")
    run(*train_command(folder), "--out", tmp_path, "--epochs", 1, "--overwrite")
    assert cbt.ConceptSet.load(tmp_path / "concepts.yaml").names == tiny.CONCEPTS
    assert (tmp_path / "concepts.former-1.yaml").read_text() == "- former"


def test_a_run_stopped_after_its_save_can_be_run_again_but_no_other(folder, tmp_path, monkeypatch):
    command = (*train_command(folder), "--out", tmp_path, "--epochs")
    with monkeypatch.context() as patch:
        patch.setattr("cb_transformers.tasks.classification.main_concepts", lambda model: open(tmp_path / "absent"))  # noqa: SIM115
        run(*command, 1, code=1)
    assert (tmp_path / "model.safetensors").exists()
    assert "not an empty folder" in run(*command, 2, code=1).stderr
    assert "Going on" in run(*command, 1).stderr
    assert "not an empty folder" in run(*command, 1, code=1).stderr


def test_an_intervention_changes_the_answer(folder):
    assert run("predict", folder / "model", "--text", "soup bread").stdout.startswith("indoors (")
    (row,) = json_lines(folder / "model", "--text", "soup bread", "--intervene", "Food=off", "--intervene", "sky = 2")
    assert (row["label"], row["intervened"]) == ("outdoors", {"food": 0, "sky": 2})


def test_texts_stay_texts_in_a_spreadsheet_and_a_terminal(folder, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(["=1+1", "-5", "soup\x1b[2J", 'a,"b"\nc']))
    rows = list(csv.DictReader(io.StringIO(run("predict", folder / "model", tmp_path / "new.json").stdout)))
    assert [row["text"] for row in rows] == ["'=1+1", "-5", "soup\\x1b[2J", 'a,"b"\nc']
    assert {row["label"] for row in rows} <= set(tiny.LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model"], "either DATA or --text"),
        (["backbone", "--text", "a"], "not a concept bottleneck"),
        (["./absent", "--text", "a"], "no folder ./absent"),
        (["model", "--text", "a", "--intervene", "fod=1"], "closest names are 'food'"),
        (["model", "--text", "a", "--intervene", "food"], "NAME=VALUE"),
        (["model", "rows.csv", "--intervene", "food=much"], "'much'"),
        (["model", "rows.csv", "--id-column", "key"], "no column 'key'"),
        (["model", "other.csv"], "no column 'words'"),
        (["model", "rows.csv", "--device", "abacus"], "--device abacus"),
    ],
)
def test_predict_names_the_cause_and_writes_nothing(folder, arguments, message, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "other.csv").write_text("text\nball")
    result = run("predict", *arguments, code=1)
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "model"], "not an empty folder"),
        (["--out", "new", "--max-length", "65"], "at most 64 tokens"),
        (["--out", "new", "--eval", "unknown.csv"], "Line 2 of unknown.csv has the unknown label 'space'"),
        (["--out", "new", "--scorer", "chat"], "too small to score"),
        (["--out", "new", "--endpoint", "http://127.0.0.1", "--scorer", "chat"], "needs --writer"),
        (["--out", "new", "--writer", "large"], "--writer does not apply, since the concepts are given"),
    ],
)
def test_train_names_the_cause_and_saves_nothing(folder, arguments, message, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "unknown.csv").write_text("words,place\nmoon,space")
    assert message in run(*train_command(folder), *arguments, code=1).stderr
    assert not list(folder.glob("new/*"))


def test_several_labels_train_and_predict_by_the_saved_thresholds(folder, tmp_path):
    mixed_topics(150, 0).to_json(tmp_path / "rows.jsonl")
    mixed_topics(30, 9).to_parquet(tmp_path / "validation.parquet")
    summary = run(
        *("train", tmp_path / "rows.jsonl", "--eval", tmp_path / "validation.parquet", "--out", tmp_path / "model"),
        *("--concepts", folder / "concepts.txt", "--backbone", folder / "backbone", "--learning-rate", 1e-3),
        *("--epochs", 8, "--balance", "--max-windows", 2),
    ).stdout
    assert "on 30 validation rows.\n" in summary
    text = "soup bread cake salt rain cloud wind moon"
    assert json_lines(tmp_path / "model", "--text", text)[0]["labels"] == ["food", "sky"]

    model = AutoModel.from_pretrained(tmp_path / "model")
    model.bottleneck.thresholds[0] = 1
    model.save_pretrained(tmp_path / "stricter")
    assert json_lines(tmp_path / "stricter", "--text", text)[0]["labels"] == ["sky"]


def test_concepts_writes_the_file_that_train_would_propose(folder, tmp_path):
    test_proposing.tickets().to_csv(data := tmp_path / "tickets.csv")
    with mock_endpoint(test_proposing.answer) as server:
        flags = ("--endpoint", server.url, "--writer", "large", "--scorer", "chat")
        printed = run("concepts", data, "--out", tmp_path / "c.yaml", *flags).stdout
        run("concepts", data, "--out", tmp_path / "c.txt", *flags)
        assert "exists" in run("concepts", data, "--out", tmp_path / "c.txt", *flags, code=1).stderr
        training = ("--eval", data, "--backbone", folder / "backbone", "--epochs", 1)
        notes = run("train", data, "--out", tmp_path / "model", *training, *flags).stderr
    first = cbt.ConceptSet.load(tmp_path / "model" / "first_concepts.yaml")
    assert notes.index(first.names[0]) < notes.index("The rest of the run will take about") < notes.index("Round 2")
    assert notes.count("will take about") == 1
    concepts = cbt.ConceptSet.load(tmp_path / "c.yaml")
    assert "praise\n  The " in printed
    assert cbt.ConceptSet.load(tmp_path / "model" / "concepts.yaml") == concepts
    assert cbt.ConceptSet.load(tmp_path / "c.txt").names == concepts.names
    assert AutoModel.from_pretrained(tmp_path / "model").config.concept_names == concepts.names


def test_a_run_that_was_stopped_at_its_first_list_goes_on_from_the_edited_file(folder, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    test_proposing.tickets().to_csv(data := tmp_path / "tickets.csv")
    first = tmp_path / "model" / "first_concepts.yaml"
    with mock_endpoint(test_proposing.answer) as server:
        command = ("train", data, "--out", first.parent, "--backbone", folder / "backbone", "--epochs", 1)
        command += ("--endpoint", server.url, "--writer", "large", "--scorer", "chat")
        with monkeypatch.context() as patch:
            patch.setattr("cb_transformers.tasks.text_setup.score_clauses", lambda *_, **__: stop())
            run(*command, code=130)
        first.write_text(edited := "- The price was low.\n- The screen is broken.\n")
        run(*command, "--concepts", first)
    assert AutoModel.from_pretrained(first.parent).config.concept_names == [
        "The price was low.",
        "The screen is broken.",
    ]
    assert first.read_text() == edited

"""A stand-in for a classifier that the user already has."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, pipeline

import cb_transformers as cbt

from .. import tiny
from ..cli.test_commands import json_lines, run

NOTE = "This model is a stand-in for owned."


def save_teacher(folder, targets, **config):
    """It has learned `targets` of the topics."""
    model = tiny.backbone("bert", AutoModelForSequenceClassification, **config)
    tokenizer, optimizer = tiny.tokenizer(), torch.optim.Adam(model.parameters(), lr=3e-3)
    tokenizer.pad_token = "<pad>"
    for rows in tiny.topic_data(1600, seed=3).iter(32):
        labels = torch.tensor([targets[topic] for topic in rows["label"]])
        model(**tokenizer(rows["text"], padding=True, return_tensors="pt"), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "owned")
    tokenizer.save_pretrained(folder / "owned")
    return folder / "owned"


def unlabeled(rows=90):
    data = tiny.topic_data(rows)
    return data.map(lambda row: {name: float(row["label"] == name) for name in tiny.CONCEPTS}, remove_columns="label")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    names = {0: "warm", 1: "never", 2: "cold"}
    return save_teacher(tmp_path_factory.mktemp("teacher"), {"sport": 2, "food": 0, "sky": 2}, id2label=names)


def test_it_learns_the_teachers_answers_from_bare_texts_and_says_that_it_is_a_stand_in(teacher, tmp_path):
    unlabeled().to_csv(tmp_path / "texts.csv")
    (tmp_path / "concepts.txt").write_text("\n".join(tiny.CONCEPTS))
    flags = ("--teacher", teacher, "--concepts", tmp_path / "concepts.txt", "--epochs", 10)
    result = run("train", tmp_path / "texts.csv", "--out", tmp_path / "model", *flags)
    assert result.stdout.startswith("Agreement with the teacher 1.000")
    assert NOTE in result.stdout
    assert "gives no text the classes ['never']" in result.stderr

    model, texts = cbt.load_model(tmp_path / "model"), list(tiny.topic_data(12, seed=9)["text"])
    assert model.config.class_names == ["warm", "cold"]
    theirs = [each["label"] for each in pipeline("text-classification", str(teacher))(texts)]
    assert [each.label for each in cbt.explain(model, texts)] == theirs
    assert json_lines(tmp_path / "model", "--text", texts[0])[0]["warning"].startswith(NOTE)
    saved = "".join((tmp_path / "model" / name).read_text() for name in ("README.md", "config.json"))
    assert ("It is a stand-in for owned" in saved, str(teacher) in saved) == (True, False)


def test_the_tables_own_labels_are_not_read(teacher, tmp_path):
    data = unlabeled(30).add_column("label", ["x", "y"] * 15)
    model = cbt.train(data, tmp_path, teacher=teacher, concepts=tiny.CONCEPTS, epochs=1, eval=data)
    assert model.config.class_names == ["warm", "cold"]


def test_a_teacher_of_several_labels_or_of_a_number_is_followed(tmp_path):
    several = {"sport": [1.0, 1.0], "food": [0.0, 0.0], "sky": [0.0, 1.0]}
    teacher = save_teacher(tmp_path / "a", several, num_labels=2, problem_type="multi_label_classification")
    settings = {"concepts": tiny.CONCEPTS, "epochs": 10}
    model = cbt.train(unlabeled(), tmp_path / "several", teacher=teacher, **settings)
    assert [each.labels for each in cbt.explain(model, ["ball goal", "soup cake"])] == [["LABEL_0", "LABEL_1"], []]

    teacher = save_teacher(tmp_path / "b", {"sport": 2.0, "food": 0.0, "sky": 1.0}, num_labels=1)
    with pytest.raises(ValueError, match="task='regress'"):
        cbt.train(unlabeled(), tmp_path / "number", teacher=teacher, **settings)
    model = cbt.train(unlabeled(), tmp_path / "number", teacher=teacher, task="regress", **settings)
    assert cbt.explain(model, "ball goal team").score == pytest.approx(2, abs=0.5)


def test_what_cannot_teach_is_refused(teacher, tmp_path):
    def refused(message, data, **options):
        with pytest.raises(ValueError, match=message):
            cbt.train(data, tmp_path / "out", concepts=tiny.CONCEPTS, **({"teacher": teacher} | options))

    refused("is no text classifier", unlabeled(), teacher=tiny.save_backbone(tmp_path / "bare", "bert"))
    refused(r"answers \['warm'\] to every text", unlabeled().filter(lambda row: row["food"]))
    refused("`label_column` does not apply", unlabeled(), label_column="food")
    refused("not one number", unlabeled(), task="regress")
    refused("`teacher` does not apply", tiny.topic_data(), task="generate")

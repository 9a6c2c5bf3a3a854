"""`review`, `corrections` and `start_from`, from end to end."""

import csv
import shutil

import pytest
from datasets import Dataset
from torch.testing import assert_close

import cb_transformers as cbt

from .. import tiny
from ..cli.test_commands import run


def labeled(rows=150, seed=0):
    data = tiny.topic_data(rows, seed)
    concepts = {name: [float(topic == name) for topic in data["label"]] for name in tiny.CONCEPTS}
    return Dataset.from_dict({"text": list(data["text"]), "label": list(tiny.class_data(rows)["label"]), **concepts})


def answers(texts, concept, value):
    return Dataset.from_list([{"text": text, "concept": concept, "value": value} for text in texts])


def found(model, texts, concept):
    return model(**tiny.batch(model, list(texts))).concepts[:, model.config.concept_names.index(concept)] > 0


DATA = labeled()
FOOD = [row["text"] for row in DATA if row["food"]]
SETTINGS = {"epochs": 8, "learning_rate": 3e-3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corrections")
    DATA.to_csv(folder / "rows.csv")
    cbt.train(DATA, folder / "model", concepts=tiny.CONCEPTS, backbone=tiny.save_backbone(folder, "bert"), **SETTINGS)
    return folder


@pytest.fixture
def trainings(monkeypatch):
    calls, train = [], cbt.CBTrainer.train
    monkeypatch.setattr(cbt.CBTrainer, "train", lambda *args, **kwargs: calls.append(1) or train(*args, **kwargs))
    return calls


def test_a_concept_marked_wrong_on_20_rows_leaves_the_class_and_the_output_says_so(folder, tmp_path, trainings):
    answers(FOOD[:20], "Food", "no").to_csv(file := tmp_path / "answers.csv")
    flags = ("--start-from", folder / "model", "--corrections", file, "--out", tmp_path / "out")
    printed = run("train", folder / "rows.csv", *flags).stdout
    before, after = (cbt.load_model(each) for each in (folder / "model", tmp_path / "out"))
    assert (found(before, FOOD, "food").all(), found(after, FOOD, "food").any()) == (True, False)
    assert found(after, DATA["text"], "sky").equal(found(before, DATA["text"], "sky"))
    assert "agrees with 20 of them, where it agreed with 0" in printed
    assert "for 'food' in the class 'indoors' was no" in printed
    assert not trainings
    card = (tmp_path / "out" / "README.md").read_text()
    assert ("people's corrections" in card, "accuracy" in after.current_figures()["figures"]) == (True, True)


def test_the_same_run_with_corrections_reuses_the_first_and_gives_what_it_would_without(folder, tmp_path, trainings):
    options = {"concepts": tiny.CONCEPTS, "backbone": str(folder), "epochs": 1}
    cbt.train(DATA, tmp_path / "first", **options)
    options["corrections"] = answers([FOOD[0], "soup rain soup"], "sky", "yes")
    reused = cbt.train(DATA, tmp_path / "reused", **options)
    assert len(trainings) == 1
    cbt.train(DATA, tmp_path / "other", seed=1, **options)
    assert len(trainings) == 2
    shutil.copytree(tmp_path / "other", tmp_path / "first", dirs_exist_ok=True)
    anew = cbt.train(DATA, tmp_path / "anew", **options)
    assert len(trainings) == 3
    assert_close(reused.state_dict(), anew.state_dict(), rtol=0, atol=0)


def test_dropping_or_renaming_a_concept_trains_nothing_and_keeps_the_others(folder, tmp_path, trainings):
    concepts = [{"name": "weather", "description": "sky"}, "food"]
    after = cbt.train(DATA, tmp_path, start_from=folder / "model", concepts=concepts)
    before = cbt.load_model(folder / "model")
    assert (after.config.concept_names, trainings) == (["weather", "food"], [])
    assert_close(after(**tiny.batch(after)).concepts, before(**tiny.batch(before)).concepts[:, [2, 1]])


def test_a_new_concept_is_learned_on_top_of_the_model(folder, tmp_path):
    data = DATA.map(lambda row: {"a ball": float("ball" in row["text"])})
    model = cbt.train(data, tmp_path, start_from=folder / "model", concepts=[*tiny.CONCEPTS, "a ball"], **SETTINGS)
    assert found(model, ["goal ball team", "goal coach team", "soup salt"], "a ball").tolist() == [True, False, False]


def test_rows_that_the_model_may_have_trained_on_give_no_score(folder, tmp_path):
    summaries = []
    for name, options in {"same": {}, "other": {"seed": 1}, "own": {"seed": 1, "eval": labeled(9, 1)}}.items():
        cbt.train(DATA, tmp_path / name, start_from=folder / "model", on_summary=summaries.append, **options)
    assert ["Accuracy" in each for each in summaries] == [True, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corrections": answers(["soup"], "fod", "no")}, "Row 1 .* closest names are 'food'"),
        ({"backbone": "other"}, "`backbone` does not apply"),
        ({"task": "regress"}, "task='classify'"),
        ({"task": "generate"}, "`start_from` does not apply"),
        ({"start_from": "tests/released/0.1.0/classifier-default"}, "Train a new one"),
    ],
)
def test_what_cannot_go_on_is_refused_before_any_training(options, message, folder, tmp_path, trainings):
    with pytest.raises(ValueError, match=message):
        cbt.train(DATA, tmp_path, **{"start_from": folder / "model"} | options)
    assert not trainings


def test_a_model_of_a_number_is_reviewed_and_corrected(folder, tmp_path):
    data = DATA.map(lambda row: {"label": 10 * row["food"] - row["sky"]}, remove_columns="label")
    first = cbt.train(data, tmp_path / "a", task="regress", concepts=tiny.CONCEPTS, backbone=str(folder), **SETTINGS)
    assert len(cbt.review(first, data, count=4)) == 4
    marks = answers(FOOD[:25], "food", 0)
    second = cbt.train(data, tmp_path / "b", task="regress", start_from=tmp_path / "a", corrections=marks)
    assert (found(first, FOOD, "food").all(), found(second, FOOD, "food").any()) == (True, False)


def test_review_asks_about_what_is_in_doubt_and_never_twice(folder, tmp_path):
    model, file = tiny.selective(tiny.classifier()), tmp_path / "first.csv"
    model.remove_concepts("sky")
    model.save_pretrained(tmp_path / "model")
    DATA.select_columns("text").map(lambda row: {"text": f"=1 {row['text']}"}).to_csv(rows := tmp_path / "rows.csv")
    run("review", tmp_path / "model", rows, "--out", file, "--count", 20)
    with file.open(encoding="utf-8-sig") as lines:
        first = list(csv.DictReader(lines))
    assert (len(first), {row["value"] for row in first}, {row["text"][0] for row in first}) == (20, {""}, {"'"})
    assert "sky" not in {row["concept"] for row in first}

    def doubt(pairs):
        states, mask, _ = model.encode(**tiny.batch(model, [text.lstrip("'") for text, _ in pairs]))
        logits = model.bottleneck.read(states, mask).concept_logits
        return (logits[range(len(pairs)), [tiny.CONCEPTS.index(name) for _, name in pairs]] - 1.3).abs().mean()

    asked = [(row["text"], row["concept"]) for row in first]
    assert doubt(asked) < doubt([(f"=1 {text}", name) for text in DATA["text"] for name in tiny.CONCEPTS[:2]]) / 2

    second = cbt.review(model, rows, count=5, corrections=Dataset.from_list([row | {"value": "no"} for row in first]))
    assert list(second["value"]) == [""] * 5 + ["no"] * 20
    assert len({(row["text"].lstrip("'"), row["concept"]) for row in second}) == 25
    assert "exists" in run("review", tmp_path / "model", rows, "--out", file, code=1).stderr

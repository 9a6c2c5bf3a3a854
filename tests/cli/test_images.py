"""`concepts`, `train` and `predict` on images."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModel

import cb_transformers as cbt
from cb_transformers.labeling import cache
from cb_transformers.tasks import image_setup

from .. import tiny_vision as vision
from .test_commands import json_lines, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds images, and a model trained on them with no concept list or captions."""
    folder = tmp_path_factory.mktemp("images")
    vision.save_images(folder / "photos", per_class=10)
    vision.save_encoder(folder / "encoder")
    vision.save_captioner(folder / "captioner", "chat")
    flags = ("--captioner", folder / "captioner", "--rationales", folder / "rationales.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "cached_assets_path", lambda name: folder)
        patch.setattr(image_setup, "choose_scorer", lambda *_, **__: vision.WordScorer())
        (folder / "summary.txt").write_text(train(folder, folder / "model", *flags).stdout)
    return folder


def train(folder, out, *flags, code=0):
    return run(
        "train", folder / "photos", "--backbone", folder / "encoder", "--epochs", 40, "--out", out, *flags, code=code
    )


def test_train_needs_only_a_folder_per_class(folder):
    # A random captioner's phrases need not tell the classes apart.
    assert (folder / "summary.txt").read_text().splitlines()[0].endswith("on 3 validation rows.")
    concepts = cbt.ConceptSet.load(folder / "model" / "concepts.yaml").names
    assert concepts == AutoModel.from_pretrained(folder / "model").config.concept_names
    images = [json.loads(line) for line in (folder / "rationales.jsonl").read_text().splitlines()]
    assert set(concepts) <= {each["phrase"] for image in images for each in image["rationales"]}
    assert all(Path(image["path"]).parent.name == image["labels"][0] for image in images)


def test_predict_gives_the_models_answer_for_unlabeled_images(folder, tmp_path):
    for label in vision.CLASSES:
        vision.typical_image(label).save(tmp_path / f"{label}.PNG")
    rows, model = json_lines(folder / "model", tmp_path), AutoModel.from_pretrained(folder / "model")
    assert [Path(row["path"]).stem for row in rows] == vision.CLASSES
    scores, classes = model(**vision.batch(model)).logits.softmax(1).max(1)
    assert [row["label"] for row in rows] == [vision.CLASSES[index] for index in classes]
    assert [row["score"] for row in rows] == pytest.approx(scores.tolist(), abs=1e-4)
    everything_off = [flag for name in model.config.concept_names for flag in ("--intervene", f"{name}=off")]
    assert len({row["label"] for row in json_lines(folder / "model", tmp_path, *everything_off)}) == 1


def test_predict_names_a_broken_image_and_answers_for_the_rest(folder, tmp_path):
    (tmp_path / "a.jpg").write_text("<html>")
    shutil.copy(folder / "photos" / "sea" / "sea0.png", tmp_path)
    result = run("predict", folder / "model", tmp_path, "--json", code=1)
    assert [json.loads(line)["label"] for line in result.stdout.splitlines()] == [None, "sea"]
    assert "a.jpg is broken" in result.stderr


def test_an_attribute_table_gives_the_concepts_and_makes_them_true(folder, tmp_path):
    (tmp_path / "table.csv").write_text("class,warm,leafy,wet\ncherry,1,0,0\nlime,0,1,0\nsea,0,0,1\n")
    flags = ("--attribute-labels", tmp_path / "table.csv", "--concepts-per-image", 1, "--gate-temperature", 0.25)
    train(folder, tmp_path / "model", *flags)
    model = AutoModel.from_pretrained(tmp_path / "model")
    assert (model.config.concept_names, model.config.gate_temperature) == (["warm", "leafy", "wet"], 0.25)
    assert model(**vision.batch(model)).concepts.nonzero().tolist() == [[0, 0], [1, 1], [2, 2]]


def test_class_names_can_be_the_concepts(folder, tmp_path):
    flags = ("--concepts-from", "classes", "--backbone", folder / "encoder")
    run("concepts", folder / "photos", *flags, "--out", tmp_path / "concepts.yaml")
    assert cbt.ConceptSet.load(tmp_path / "concepts.yaml").names == vision.CLASSES


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--concepts-from", "classes", "--budget", 10), "--budget does not apply, since"),
        (("--concepts-from", "classes", "--captioner", "any"), "--captioner does not apply, since"),
        (("--writer", "any"), "--writer does not apply, since"),
        (("--concepts-from", "attributes"), "come with no attributes"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(folder, tmp_path, flags, message):
    assert message in train(folder, tmp_path / "model", *flags, code=1).stderr
    assert not any(tmp_path.glob("model/*"))

"""The audit passes a true model, flags a false one, and says what it could not measure."""

import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoModel

import cb_transformers as cbt
from cb_transformers.data.concept_labels import with_concept_labels
from cb_transformers.labeling.scorers import PairScorer
from cb_transformers.reports.audit_classifier import CONTROLS
from cb_transformers.reports.probes import cross_fitted

from .. import tiny
from .. import tiny_vision as vision
from ..cli.test_commands import run

TEST = tiny.class_data(90, seed=1)


class WordScorer(PairScorer):
    """Knows the toy language."""

    batch_size, description = 64, "a word list"

    def load(self):
        pass

    def _settings(self):
        return "words"

    def _score_batch(self, pairs):
        return [float(text.split()[0] in tiny.WORDS.get(concept, ())) for text, concept in pairs]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, folder = tiny.classifier(), tmp_path_factory.mktemp("audited")
    cbt.CBTrainer(model, tiny.arguments(folder, learning_rate=1e-3), train_dataset=tiny.class_data(320)).train()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def model(trained):
    return AutoModel.from_pretrained(trained)


def test_a_true_classifier_passes_and_every_figure_has_an_interval_and_a_sentence(model):
    before = copy.deepcopy(model.state_dict())
    report = cbt.audit(model, TEST, train_data=tiny.class_data(90))
    facts = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (facts["flags"], facts["unmeasured"]) == ([], {})
    for name in report.figures:
        assert facts[name]["interval"][0] <= facts[name]["value"] <= facts[name]["interval"][1]
        assert facts[name]["sentence"].endswith(".")
    for name in ("accuracy", "probe_accuracy", "concept_auc_within_class", "accuracy_with_true_concepts"):
        assert report[name].value > 0.9
    assert report["removed_concept_recovery"].value > 0.8  # a text has just one of the three topics
    assert sum(cell["rows"] for cell in facts["details"]["confusions"]) == 90
    assert report.to_html().count("data:image/png") == 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("own_labels", [True, False])
def test_shuffled_names_are_flagged_though_the_accuracy_is_the_same(model, own_labels):
    data = TEST if own_labels else TEST.remove_columns(tiny.CONCEPTS)
    true = cbt.audit(model, data, scorer=WordScorer())
    model.config.concept_names = model.config.concept_names[::-1]
    shuffled = cbt.audit(model, data, scorer=WordScorer())
    assert (true.flags, true["accuracy"]) == ([], shuffled["accuracy"])
    assert shuffled.flags[:2] == ["reason_precision", "concept_auc_within_class"]
    assert str(shuffled).splitlines()[1].startswith("Warning: Many reasons are false.")
    assert list(true.to_dict())[:2] == ["named_share", "reason_precision"]
    assert true["reason_precision"].value > 0.95
    by_concept = shuffled.tables["reasons_by_concept"]
    assert {row["concept"] for row in by_concept if row["unreliable"]} == {"sport", "sky"}
    weighed = np.average([row["true"] for row in by_concept], weights=[row["shown"] for row in by_concept])
    assert shuffled["reason_precision"].value == pytest.approx(weighed)


def test_concepts_that_never_apply_are_flagged(model):
    model.config.concept_names = ["walrus", "teapot", "The text is about the outdoors."]
    report = cbt.audit(model, TEST, scorer=WordScorer())
    assert report.flags == ["reason_precision", "top_example_precision"]
    assert "no concept is present" in report.unmeasured["concept_auc"]
    assert report["class_name_concepts"].value == 1


def test_what_is_not_measured_comes_with_its_reason(model):
    report = cbt.audit(model, TEST.remove_columns(tiny.CONCEPTS), scorer=None, max_rows=40)
    assert report.rows == 40
    assert all("training rows" in report.unmeasured[name] for name in CONTROLS)
    with pytest.raises(KeyError, match="no scorer"):
        report["concept_auc"]


def test_the_scorer_of_the_training_rows_is_not_taken_for_your_own_labels(tmp_path):
    model, data = tiny.classifier(), TEST.remove_columns(tiny.CONCEPTS)
    scored = cbt.score_concepts(data, tiny.CONCEPTS, scorer=WordScorer()).shuffle(seed=0).map(lambda row: {"n": 1})
    cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=1), train_dataset=scored).train()
    assert model.config.label_sources == ["a word list"]
    assert "also labeled the training rows" in cbt.audit(model, scored, scorer=WordScorer())["concept_auc"].sentence


def test_dead_duplicate_and_removed_concepts_are_found(model):
    model.add_concepts(["dead", "twin"])
    with torch.no_grad():
        for tensor in model.bottleneck.reader.parameters():
            tensor[4] = tensor[0]
    report = cbt.audit(model, TEST)
    assert [(row["concept"], row["why"]) for row in report.tables["concepts_to_check"]] == [
        ("dead", "dead"),
        ("twin", "moves with “sport”"),
    ]
    model.remove_concepts("sport")
    recovery = cbt.audit(model, TEST, train_data=TEST)["removed_concept_recovery"]
    assert (recovery.value > 0.99, "a removed concept" in recovery.sentence) == (True, True)
    assert model.removed_concepts == ["sport"]


def test_only_the_nonlinear_probe_reads_an_exclusive_or():
    points = torch.randn(400, 2)
    labels = torch.nn.functional.one_hot((points.prod(1) > 0).long()).float()
    linear, network = (
        (cross_fitted(points, labels, True, n).argmax(1) == labels[:, 1]).float().mean() for n in (0, 16)
    )
    assert linear < 0.7 < 0.85 < network


def test_images_with_true_directions_pass_and_shuffled_ones_are_flagged(tmp_path):
    def labeled(data):
        table = np.tile(np.eye(3, dtype=np.float32), 2)
        return with_concept_labels(
            data, table[[vision.CLASSES.index(name) for name in data["label"]]], vision.CONCEPTS
        )

    encoder = vision.save_encoder(tmp_path / "encoder")
    model = cbt.VIRALForImageClassification.from_backbone(
        encoder, vision.CONCEPTS, vision.CLASSES, concepts_per_image=2
    )
    train, test = labeled(vision.image_data(48)), labeled(vision.image_data(30, 1))
    cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=30), train_dataset=train).train()
    report = cbt.audit(model.eval(), test, train_data=train)
    assert (report.flags, model.training) == ([], False)
    assert report["random_concept_accuracy"].value > 0.6
    assert "data:image/jpeg" in report.to_html()
    model.config.concept_names = [*vision.CONCEPTS[1:], vision.CONCEPTS[0]]
    assert cbt.audit(model, test).flags == ["concept_agreement_gain"]
    unlabeled = cbt.audit(model, vision.image_data(30, 1))
    assert "own dual encoder" in unlabeled["concept_agreement"].sentence


def test_a_language_model_passes_once_it_is_trained(pretrained, encoder, tmp_path):
    model, test = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS), tiny.topic_data(150, seed=1)
    before = cbt.audit(model, test, scorer=encoder, samples=16)
    assert "steerability" in before.flags
    assert before["perplexity"].value == pytest.approx(before["backbone_perplexity"].value, rel=1e-4)
    cbt.CBTrainer(model, tiny.arguments(tmp_path), train_dataset=tiny.topic_data(320)).train()
    after = cbt.audit(model, test, scorer=encoder, samples=16)
    assert (after.flags, after.unmeasured) == ([], {})
    assert after["linear_leakage"].value < before["linear_leakage"].value - 0.15
    assert after["suppression"].value > before["suppression"].value + 0.2
    assert after.overview.tokens["sky"][0] in tiny.WORDS["sky"]
    assert model.bottleneck.strength.tolist() == [3, 3, 3]
    json.dumps(after.to_dict(), allow_nan=False)


def test_the_command_writes_json_a_page_and_the_card(trained, model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    TEST.to_csv(rows := tmp_path / "rows.csv", sep=";")
    flags = ("--train", rows, "--json", "--html", tmp_path / "report.html", "--update-card")
    facts = json.loads(run("audit", tmp_path / "model", rows, *flags).stdout)
    assert facts["concept_auc"]["value"] > 0.9
    assert set(CONTROLS) <= set(facts)
    assert facts["accuracy"]["sentence"] in (tmp_path / "report.html").read_text()
    assert facts["accuracy"]["sentence"] in (tmp_path / "model" / "README.md").read_text()
    assert "Not measured" in run("audit", trained, rows).stdout
    assert "no HTML file" in run("audit", trained, rows, "--html", rows, code=1).stderr


def test_edit_removes_restores_and_refits(trained, model, tmp_path):
    assert run("edit", trained, "--remove", "Food", "--out", tmp_path / "a").stdout == "food\n"
    run("edit", tmp_path / "a", "--restore", "food", "--out", tmp_path / "b")
    assert (tmp_path / "b" / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()
    TEST.to_csv(tmp_path / "rows.csv")
    again = ("edit", tmp_path / "a", "--refit", tmp_path / "rows.csv", "--out", tmp_path / "a")
    assert "--overwrite" in run(*again, code=1).stderr
    run(*again, "--overwrite")
    refitted = AutoModel.from_pretrained(tmp_path / "a")
    assert not refitted.bottleneck.head.weight[:, 1].any()
    assert refitted.bottleneck.head.weight[1, [0, 2]].gt(0).all()
    assert "closest names" in run("edit", trained, "--remove", "fod", "--out", tmp_path / "c", code=1).stderr
    assert not (tmp_path / "c").exists()


def test_predict_writes_what_explain_gives(trained, model, tmp_path):
    result = run("predict", trained, "--text", "soup of", "--json", "--html", tmp_path / "page.html")
    explanation = cbt.explain(model, "soup of")
    assert json.loads(result.stdout) == explanation.to_dict()
    assert run("predict", trained, "--text", "soup of").stdout == f"{explanation}\n"
    assert explanation._repr_html_().strip() in (tmp_path / "page.html").read_text()

"""Texts in other languages: the models that are chosen for them, and no reason for a text that is not understood."""

import pytest
from datasets import Dataset

import cb_transformers as cbt
from cb_transformers.labeling.languages import ENGLISH, MULTILINGUAL, main_languages, models_for
from cb_transformers.reports.audit_truth import choose_judge
from cb_transformers.tasks import setup_for
from cb_transformers.tasks.options import TrainOptions

from ..cli.test_commands import run

EN = ["The soup was cold and the waiter ignored us.", "We had a lovely evening by the harbour."]
DE = ["Die Suppe war kalt und der Kellner hat uns ignoriert.", "Wir hatten einen wunderschönen Abend am Hafen."]
ZH = ["汤是凉的，服务员也不理我们。", "我们在港口边度过了一个美好的夜晚。"]


@pytest.mark.parametrize(
    ("texts", "languages"),
    [
        (EN, ["en"]),
        (DE, ["de"]),
        (ZH * 3 + DE, ["zh", "de"]),
        (EN * 3 + DE, ["en", "de"]),
        (EN * 20 + DE, ["en"]),
        (["12", "ok", ":-)"], ["en"]),
    ],
)
def test_the_languages_of_a_table(texts, languages):
    assert main_languages(texts) == languages
    assert models_for(texts) == (ENGLISH if languages == ["en"] else MULTILINGUAL)


def setup(texts, **options):
    data = Dataset.from_dict({"text": texts * 2, "label": ["bad", "good"] * 2})
    return setup_for(data, TrainOptions(**options))


def test_the_backbone_suits_the_texts_and_the_scorer_also_the_concepts(warnings_logged):
    german = setup(DE)
    assert (german.backbone, german.scorer().model_name) == (MULTILINGUAL.embedder, MULTILINGUAL.scorer)
    mixed = setup(EN, concepts=["Das Essen war schlecht.", "Der Kellner war unfreundlich."])
    assert (mixed.backbone, mixed.scorer().model_name) == (ENGLISH.embedder, MULTILINGUAL.scorer)
    own = setup(ZH, backbone="my/backbone", scorer="my/scorer")
    assert (own.backbone, own.scorer().model_name) == ("my/backbone", "my/scorer")
    assert own.scorer().shortlister.model_name == MULTILINGUAL.embedder


def test_the_command_says_which_models_read_a_german_table(encoder, tmp_path):
    rows = Dataset.from_dict({"text": DE * 4, "label": ["bad", "good"] * 4, "cold": [1, 0] * 4})
    rows.to_csv(tmp_path / "rows.csv")
    (tmp_path / "concepts.txt").write_text("cold")
    flags = ("--concepts", tmp_path / "concepts.txt", "--backbone", encoder, "--epochs", 1)
    notes = run("train", tmp_path / "rows.csv", "--out", tmp_path / "model", *flags).stderr
    assert f"The texts are in de. The backbone is {encoder}, and the scorer {MULTILINGUAL.scorer}." in notes


@pytest.fixture(scope="module")
def english_model(tmp_path_factory):
    """The real backbone, which finds "service" in any language."""
    subjects = ["The service", "Our waiter", "The staff", "The restaurant", "The pizza", "The dessert"]
    verdicts = {
        "good": ["excellent", "super", "perfect", "fantastic"],
        "bad": ["miserable", "horrible", "terrible", "slow"],
    }
    rows = [
        {"text": f"{subject} was {verdict}.", "label": label, "praise": label == "good", "blame": label == "bad"}
        for subject in subjects
        for label, words in verdicts.items()
        for verdict in words
    ]
    return cbt.train(
        Dataset.from_list(rows), tmp_path_factory.mktemp("english"), concepts=["praise", "blame"], epochs=6
    )


def test_a_text_in_another_language_gets_no_reason(english_model):
    foreign = ["Der Service war wirklich miserabel, nie wieder.", "Le service était vraiment excellent ce soir.", *ZH]
    assert english_model.config.languages == ["en"]
    assert all(
        each.named for each in cbt.explain(english_model, ["The service was excellent.", "The food was horrible."])
    )
    for each in cbt.explain(english_model, foreign):
        assert (each.named, each.concepts, "do not trust" in each.warning) == (False, [], True)
    batch = english_model.processing_class(foreign, padding=True, return_tensors="pt")
    assert not english_model(**batch).concepts.any()
    assert cbt.explain(english_model, foreign[0], intervene="blame").named

    probe = english_model.bottleneck.legibility.clone()
    english_model.bottleneck.legibility.zero_()
    assert english_model(**batch).named.any()
    english_model.bottleneck.legibility.copy_(probe)


def test_the_audits_judge_reads_the_models_language(english_model):
    config = type(english_model.config).from_dict(english_model.config.to_dict())
    assert choose_judge(config, "auto")[0].model_name == ENGLISH.quick_scorer
    config.languages = ["de"]
    assert choose_judge(config, "auto")[0].model_name == MULTILINGUAL.scorer

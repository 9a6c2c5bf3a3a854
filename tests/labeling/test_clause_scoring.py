"""Labeling clauses within a budget, and training on those labels."""

import random
import re

import numpy as np
import pytest
from datasets import Dataset
from scipy.special import expit

import cb_transformers as cbt
from cb_transformers.data.clause_labels import read_clause_labels
from cb_transformers.data.concept_labels import label_sources, read_concept_labels
from cb_transformers.labeling.scorers import UNRELATED, PairScorer

from .. import tiny


class Bags:
    """Embeds a text by the topics of its words."""

    def embed(self, texts, as_queries=False):
        topics = [
            [any(word in [name, *words] for word in text.split()) for name, words in tiny.WORDS.items()]
            for text in texts
        ]
        noise = [np.random.default_rng(list(text.encode())).normal(size=40) for text in texts]
        vectors = np.hstack([topics, 0.1 * np.array(noise)]).astype(np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class ToyScorer(PairScorer):
    """Knows the toy language. `biases` move a concept's logits, as a wording does."""

    batch_size, description, shortlister = 64, "a word list", Bags()

    def __init__(self, **biases):
        self.biases, self.pairs = biases, []

    def load(self):
        pass

    def _settings(self):
        return self.biases

    def _score_batch(self, pairs):
        self.pairs += pairs
        return [float(expit(10 * has(text, concept) - 5 + self.biases.get(concept, 0))) for text, concept in pairs]


def has(text, concept):
    return bool(set(text.split()) & set(tiny.WORDS.get(concept, ())))


def sentences(rows, seed=0):
    """Three sentences each, of which one has a topic. That decides the class."""
    rng, topics = random.Random(seed), tiny.topic_data(rows, seed)
    texts = [
        rng.sample([text, *(" ".join(rng.choices(tiny.FILLERS, k=4)) for _ in "ab")], 3) for text in topics["text"]
    ]
    labels = ["indoors" if topic == "food" else "outdoors" for topic in topics["label"]]
    return Dataset.from_dict({"text": [" . ".join(each) + " ." for each in texts], "label": labels})


def truth(texts, names=tiny.CONCEPTS):
    return np.array([[has(text, name) for name in names] for text in texts])


@pytest.mark.parametrize("biases", [{}, {"sport": 6, "sky": -4}])
def test_the_labels_are_right_whatever_a_wording_does_to_the_probabilities(biases):
    data = cbt.score_clauses(sentences(30), tiny.CONCEPTS, scorer=ToyScorer(**biases))
    assert np.array_equal(read_concept_labels(data, tiny.CONCEPTS) > 0.5, truth(data["text"]))
    for text, (clauses, labels) in zip(data["text"], read_clause_labels(data, tiny.CONCEPTS), strict=True):
        assert " ".join(clauses) == text
        assert np.array_equal(labels > 0.5, truth(clauses))
    assert label_sources(data) == ["a word list"]
    assert not any(UNRELATED[0] in str(row) for row in data)


def test_a_budget_is_kept_and_goes_to_the_pairs_that_may_be_present():
    data = cbt.score_clauses(sentences(300), tiny.CONCEPTS, scorer=(scorer := ToyScorer()), budget=600)
    assert len(scorer.pairs) == len(set(scorer.pairs)) == 600
    labels, expected = read_concept_labels(data, tiny.CONCEPTS), truth(data["text"])
    is_labeled = np.array([bool(each) for each in data["clause_labels"]])
    assert (90 < is_labeled.sum() < 130, np.isnan(labels[~is_labeled]).all()) == (True, True)
    assert np.array_equal(labels[is_labeled] > 0.5, expected[is_labeled])
    with pytest.raises(ValueError, match="less than one for each of the 3"):
        cbt.score_clauses(sentences(3), tiny.CONCEPTS, scorer=scorer, budget=2)


def test_a_concept_that_the_scorer_never_affirms_is_absent_and_named(warnings_logged):
    data = cbt.score_clauses(sentences(30), [*tiny.CONCEPTS, "walrus"], scorer=ToyScorer(sky=-6))
    assert read_concept_labels(data, ["sky", "walrus"]).max() < 0.01
    assert "in no clause, so reword or drop them: 'sky', 'walrus'" in warnings_logged.text


def test_your_own_labels_are_kept_cost_nothing_and_overrule_the_clauses(tmp_path):
    data = Dataset.from_dict(
        {
            "text": ["ball . soup", "the . rain", "cake"],
            "label": [*tiny.LABELS, "indoors"],
            "sport": [0, 1, None],
            "sky": [0, 1, 0],
        }
    )
    data = cbt.score_clauses(data, tiny.CONCEPTS, scorer=(scorer := ToyScorer()))
    assert {concept for _, concept in scorer.pairs} == {"sport", "food"}
    rows = cbt.CBTrainer(tiny.classifier(), tiny.arguments(tmp_path), train_dataset=data).train_dataset.take(len(data))
    assert list(rows["clause_ids"]) == [[1, 1, 2], [1, 1, 2], [1]]
    first, second, _ = (np.array(each).round() for each in rows["clause_scores"])
    np.testing.assert_array_equal(first, [[0, 0, 0], [0, 1, 0]])
    np.testing.assert_array_equal(second, [[np.nan, 0, np.nan]] * 2)


def test_clause_labels_follow_their_names_through_json_and_survive_a_changed_text(tmp_path):
    data = cbt.score_clauses(sentences(6), tiny.CONCEPTS[::-1], scorer=ToyScorer())
    data.to_json(tmp_path / "rows.jsonl")
    data = Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=tmp_path)
    data = data.map(lambda row: {"text": "of of " + row["text"].rpartition(" . ")[0] + " ."})
    rows = cbt.CBTrainer(tiny.classifier(), tiny.arguments(tmp_path), train_dataset=data).train_dataset.take(len(data))
    for text, row in zip(data["text"], rows, strict=True):
        words = np.array(text.split())
        clauses = [" ".join(words[np.array(row["clause_ids"]) == number]) for number in (1, 2)]
        assert (row["clause_ids"][:2], " ".join(clauses)) == ([0, 0], text.removeprefix("of of "))
        assert np.array_equal(np.array(row["clause_scores"]) > 0.5, truth(clauses))


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
@pytest.mark.parametrize("streamed", [False, True])
def test_joined_rows_carry_their_clauses_labels_and_teach_no_class(problem_type, streamed, tmp_path):
    data = cbt.score_clauses(sentences(12), tiny.CONCEPTS, scorer=ToyScorer())
    model, args = tiny.classifier(problem_type=problem_type), tiny.arguments(tmp_path, max_steps=2)
    trainer = cbt.CBTrainer(model, args, train_dataset=data.to_iterable_dataset() if streamed else data)
    batch = trainer.data_collator(list(trainer.train_dataset)[12:])
    texts = model.processing_class.batch_decode(batch["input_ids"])
    assert np.array_equal(batch["concept_labels"] > 0.5, truth(texts))
    assert (len(texts), model(**batch).loss) == (24, 0)
    trainer.train()
    assert model.bottleneck.head.bias.isfinite().all()


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny.save_backbone(tmp_path_factory.mktemp("backbone"), "bert")


def test_train_gives_true_reasons_with_their_evidence_and_reports_on_them(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("cb_transformers.reports.audit_truth.JUDGES", ["second"])
    monkeypatch.setattr("cb_transformers.reports.audit_truth.EntailmentScorer", lambda *_, **__: ToyScorer(sky=-9))
    settings = {"backbone": backbone, "learning_rate": 1e-3, "epochs": 8, "on_summary": (summary := []).append}
    concepts = [*tiny.CONCEPTS, "walrus"]
    model = cbt.train(sentences(300), tmp_path, concepts=concepts, scorer=ToyScorer(), named_only=True, **settings)
    found = cbt.explain(model, list(sentences(30, seed=1)["text"]))
    assert np.mean([each.named for each in found]) > 0.9
    for each in found:
        for concept in each.to_dict()["concepts"]:
            evidence = concept["evidence"]
            assert each.subject[evidence["start"] : evidence["end"]] == evidence["text"]
            assert (has(evidence["text"], concept["name"]), evidence["text"].count(".")) == (True, 1)
    assert cbt.explain(model, "the a of . is on the .").label is None
    concepts = cbt.explain(model, "soup salt", intervene="sky").to_dict()["concepts"]
    assert {each["name"]: each["evidence"] is None for each in concepts} == {"food": False, "sky": True}
    assert re.search(r"drop them:\n  walrus \(never found\)\n  sky \(0% of \d+ confirmed\)$", summary[0])


def test_train_takes_scored_rows_as_they_are_and_a_new_concept_is_scored_with_its_rivals(backbone, tmp_path):
    data = cbt.score_clauses(sentences(30), tiny.CONCEPTS[:2], scorer=ToyScorer())
    settings = {"concepts": tiny.CONCEPTS[:2], "backbone": backbone, "epochs": 1}
    scored = cbt.train(data, tmp_path / "a", scorer=(unused := ToyScorer(food=1)), **settings)
    assert (unused.pairs, scored.config.label_sources) == ([], ["a word list"])
    for clauses, labels in read_clause_labels(
        cbt.score_clauses(data, tiny.CONCEPTS, scorer=ToyScorer()), tiny.CONCEPTS
    ):
        assert np.array_equal(labels.round(), truth(clauses))
    with pytest.raises(ValueError, match="CSV does not"):
        cbt.train(sentences(30).add_column("clause_labels", ["[]"] * 30), tmp_path / "c", **settings)


def test_nonsense_concepts_name_nothing_and_cost_no_accuracy(backbone, tmp_path):
    settings = {"backbone": backbone, "learning_rate": 1e-3, "epochs": 8, "on_summary": (summary := []).append}
    model = cbt.train(sentences(300), tmp_path, concepts=["walrus", "teapot"], scorer=ToyScorer(), **settings)
    found = cbt.explain(model, test := sentences(30, seed=1))
    assert [(each.label, each.named) for each in found] == [(label, False) for label in test["label"]]
    assert "The concepts make 0% of the decisions" in summary[0]
    assert cbt.audit(model, sentences(90, seed=1), scorer=None).flags == ["named_share"]

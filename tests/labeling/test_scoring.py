import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.labeling.scoring import choose_pairs, equal_shares

from .. import tiny

CONCEPTS = [{"name": "sport", "description": "ball and goal"}, "soup"]
DESCRIPTIONS = ["ball and goal", "soup"]


class CountingScorer(cbt.EntailmentScorer):
    """Records the pairs that reach the model, and dies once it has scored `lifetime` of them."""

    def __init__(self, folder, lifetime=np.inf, **kwargs):
        super().__init__(folder, shortlister=cbt.CosineScorer(folder), batch_size=4, dtype=torch.float32, **kwargs)
        self.pairs, self.lifetime = [], lifetime

    def _score_batch(self, pairs):
        if len(self.pairs) >= self.lifetime:
            raise KeyboardInterrupt
        self.pairs += pairs
        return super()._score_batch(pairs)


@pytest.fixture
def entailment(encoder):
    return CountingScorer(encoder)


def scores(data, concepts=CONCEPTS, **kwargs):
    return np.array(tiny.scores(cbt.score_concepts(data, concepts, **kwargs)))


@torch.no_grad()
def test_entailment_scores_are_each_pairs_probability(encoder, entailment):
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(encoder),
        AutoTokenizer.from_pretrained(encoder),
    )
    expected = [
        [
            model(**tokenizer(text, claim, return_tensors="pt")).logits.softmax(-1)[0, 2].item()
            for claim in DESCRIPTIONS
        ]
        for text in tiny.TEXTS
    ]
    assert scores(Dataset.from_dict({"text": tiny.TEXTS}), scorer=entailment) == pytest.approx(
        np.array(expected), abs=1e-5
    )


@pytest.mark.parametrize("present_at", [1, 0.98])
@torch.no_grad()
def test_cosine_scores_are_those_of_mean_embeddings(encoder, present_at):
    model, tokenizer = AutoModel.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder)

    def embed(text):
        return model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1)

    cosines = np.array(
        [[torch.cosine_similarity(embed(text), embed(claim)).item() for claim in DESCRIPTIONS] for text in tiny.TEXTS]
    )
    scorer = cbt.CosineScorer(encoder, present_at=present_at, dtype=torch.float32)
    actual = scores(Dataset.from_dict({"text": tiny.TEXTS}), scorer=scorer)
    assert actual == pytest.approx((cosines / present_at).clip(0, 1), abs=1e-5)


def test_scores_do_not_depend_on_the_class_and_the_other_columns_stay(entailment):
    data = tiny.topic_data(12)
    scored = cbt.score_concepts(data, CONCEPTS, scorer=entailment, budget=10)
    assert scored.remove_columns("concept_labels").to_list() == data.to_list()
    np.testing.assert_array_equal(
        tiny.scores(scored), scores(data.remove_columns("label"), scorer=entailment, budget=10)
    )


def test_a_budget_is_shared_equally_and_leaves_the_rest_unknown(entailment):
    data = tiny.topic_data(12)
    some, every = scores(data, scorer=entailment, budget=10), scores(data, scorer=entailment)
    known = ~np.isnan(some)
    assert known.sum(0).tolist() == [5, 5]
    assert some[known] == pytest.approx(every[known], abs=1e-5)


def test_labels_that_are_there_are_kept_and_cost_nothing(entailment):
    data = Dataset.from_dict({"text": tiny.TEXTS, "sport": [1, None, 0]})
    first = cbt.score_concepts(data, CONCEPTS, scorer=entailment, budget=4)
    labels = np.array(tiny.scores(first))
    assert labels[::2, 0].tolist() == [1, 0]
    assert not np.isnan(labels).any()

    assert len(entailment.pairs) == 4

    more = scores(first, ["rain", *CONCEPTS], scorer=entailment)
    assert more[:, 1:].tolist() == labels.tolist()
    assert not np.isnan(more).any()


@pytest.mark.parametrize("start_from", ["the scored rows", "the raw rows"])
def test_a_new_concept_costs_only_its_own_pairs(entailment, start_from):
    data = tiny.topic_data(30)
    scored = cbt.score_concepts(data, CONCEPTS, scorer=entailment, budget=24)
    entailment.pairs.clear()
    scores(scored if start_from == "the scored rows" else data, ["rain", *CONCEPTS], scorer=entailment, budget=24)
    assert [description for _, description in entailment.pairs] == ["rain"] * 8


def test_a_larger_budget_adds_to_what_is_there(entailment):
    scored = cbt.score_concepts(tiny.topic_data(30), CONCEPTS, scorer=entailment, budget=10)
    assert np.isfinite(scores(scored, scorer=entailment, budget=10)).sum() == 10
    assert np.isfinite(scores(scored, scorer=entailment, budget=16)).sum() == len(entailment.pairs) == 16


def test_an_interrupted_run_goes_on_where_it_stopped_and_says_how_long_it_will_take(encoder, capsys, monkeypatch):
    monkeypatch.setattr("cb_transformers.labeling.cache.LONG_SECONDS", 0)
    data, second = tiny.topic_data(20), CountingScorer(encoder)
    with pytest.raises(KeyboardInterrupt):
        scores(data, scorer=CountingScorer(encoder, lifetime=12))
    assert np.isfinite(scores(data, scorer=second)).all()
    assert len(second.pairs) == 28
    assert "28 to do and 12 cached. It will take about" in capsys.readouterr().err


def test_a_changed_model_does_not_get_its_predecessors_scores(encoder, tmp_path):
    data, folder = tiny.topic_data(3), shutil.copytree(encoder, tmp_path / "nli")
    before = scores(data, scorer=CountingScorer(folder))
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model.classifier.bias.data[2] += 1
    model.save_pretrained(folder)
    assert (scores(data, scorer=CountingScorer(folder)) > before + 0.05).all()


@given(seed=st.integers(0, 1000), share=st.floats(0, 1))
def test_chosen_pairs_spend_the_whole_budget_and_nest_as_it_grows(seed, share):
    generator = np.random.default_rng(seed)
    missing, cosines = generator.random((30, 4)) < generator.random(4), generator.random((30, 4))
    counts = equal_shares(budget := int(share * missing.sum()), missing.sum(0))
    chosen, fewer = (choose_pairs(missing, cosines, each, "abcd", seed) for each in (counts, counts // 2))
    assert chosen.sum() == budget
    assert not (chosen & ~missing).any()
    assert not (fewer & ~chosen).any()


def test_half_of_a_share_goes_to_the_closest_texts():
    cosines = np.linspace(1, 0, 1000)[:, None]
    chosen = choose_pairs(np.ones((1000, 1), dtype=bool), cosines, np.array([40]), ["a"], seed=0)
    assert chosen[:20].all()
    assert chosen[100:].sum() >= 14


def test_in_windows_a_text_scores_as_its_best_part(encoder):
    parts = ["ball goal team", "soup bread salt", "rain of a", "moon moon"]
    each = scores(Dataset.from_dict({"text": parts}), scorer=CountingScorer(encoder))
    for windows in (1, 3, 9):
        scorer = CountingScorer(encoder, max_length=3, max_windows=windows)
        whole = scores(Dataset.from_dict({"text": [" ".join(parts)]}), scorer=scorer)
        assert whole[0] == pytest.approx(each[:windows].max(0), abs=1e-5)


def test_a_text_past_the_scorers_length_is_cut(entailment):
    assert np.isfinite(scores(Dataset.from_dict({"text": ["soup " * 500]}), scorer=entailment)).all()


def test_a_scorer_or_budget_that_cannot_work_is_refused(entailment, tmp_path):
    data = tiny.topic_data(3)
    with pytest.raises(ValueError, match="'cosin'"):
        scores(data, scorer="cosin")
    with pytest.raises(ValueError, match="less than one for each"):
        scores(data, scorer=entailment, budget=1)
    with pytest.raises(ValueError, match="not an entailment model"):
        scores(data, scorer=cbt.EntailmentScorer(tiny.save_backbone(tmp_path, "bert")))


@pytest.mark.parametrize("scorer", ["cosine", "entailment"])
def test_the_real_scorers_find_each_texts_concept(scorer):
    data = Dataset.from_dict(
        {"text": ["The waiter shouted at us and ignored our table.", "The pasta tasted wonderful."]}
    )
    labels = scores(data, ["The waiter was rude.", "The food was delicious."], scorer=scorer)
    assert (labels.diagonal() > 0.7).all()
    assert (np.fliplr(labels).diagonal() < labels.diagonal() - 0.2).all()


@pytest.mark.parametrize("words", [1, 5, 40])
@pytest.mark.parametrize("shares_keys", [False, True])
def test_debertas_shortcuts_change_no_score(words, shares_keys, tmp_path):
    relative = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["c2p", "p2c"]}
    labels = {"id2label": {0: "entailment", 1: "other"}, "pooler_hidden_size": 32, "share_att_key": shares_keys}
    folder = tiny.save_backbone(tmp_path, "deberta-v2", AutoModelForSequenceClassification, **relative, **labels)
    scorer, texts = cbt.EntailmentScorer(folder, dtype=torch.float32), ["ball", " ".join(tiny.VOCABULARY[3:] * 2)]
    scorer.tokenizer.pad_token = "<pad>"
    texts = [" ".join(text.split()[:words]) for text in texts]
    stock = AutoModelForSequenceClassification.from_pretrained(folder)
    expected = stock(**scorer.tokenizer(texts, ["soup"] * 2, padding=True, return_tensors="pt")).logits.softmax(-1)
    found = scorer.score(texts, ["soup"], np.ones((2, 1), dtype=bool))
    np.testing.assert_allclose(found[:, 0], expected[:, 0].detach(), atol=1e-6)

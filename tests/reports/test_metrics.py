import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from transformers import EvalPrediction

import cb_transformers as cbt
from cb_transformers.reports.audit import resampled, share
from cb_transformers.reports.metrics import concepts_needed

seeds = st.integers(0, 1000).map(np.random.default_rng)


@given(seeds, st.booleans())
def test_accuracy_and_f1_are_scikit_learns(generator, multi_label):
    said, truth = generator.integers(2, size=(2, 30, 3)) if multi_label else generator.integers(4, size=(2, 30))
    assert cbt.accuracy(said, truth) == pytest.approx(reference.accuracy_score(truth, said))
    assert cbt.macro_f1(said, truth) == pytest.approx(reference.f1_score(truth, said, average="macro"))


@given(seeds)
def test_the_auc_counts_ties_as_half_and_compares_within_a_class(generator):
    scores, labels = generator.integers(5, size=(60, 1)), generator.choice([0, 1, np.nan], size=(60, 1))
    classes, known = generator.choice(["x", "y"], size=60), ~np.isnan(labels[:, 0])
    assert cbt.concept_auc(scores, labels) == pytest.approx(reference.roc_auc_score(labels[known], scores[known]))
    pairs = (labels == 1) & (labels.T == 0) & (classes[:, None] == classes)
    assert cbt.concept_auc(scores, labels, classes) == pytest.approx(
        (np.sign(scores - scores.T)[pairs].mean() + 1) / 2
    )


def test_small_cases_by_hand():
    assert cbt.calibration_error([[0.95, 0.05]] * 2 + [[0.35, 0.65]] * 2, [0, 1, 1, 1]) == pytest.approx(0.4)
    assert concepts_needed([[10, -0.1, 0], [1, 1, -1], [0, 0, 0]]).tolist() == [1, 3, 0]
    assert np.isnan(cbt.concept_auc([[1], [2]], [[1], [1]]))
    with pytest.raises(ValueError, match=r"\(2,\) and \(3,\)"):
        cbt.accuracy([0, 1], [0, 1, 1])


def test_intervals_cover_the_true_mean_about_as_often_as_they_claim():
    samples = np.random.default_rng(0).random((150, 100)) < 0.3
    for estimate in (share, lambda hits: resampled(np.mean, hits)):
        assert 0.88 < np.mean([low <= 0.3 <= high for _, (low, high) in map(estimate, samples)]) < 0.995


@pytest.mark.parametrize(
    ("name", "predictions", "references"),
    [
        ("accuracy", [0, 1, 2], [0, 1, 1]),
        ("macro_f1", [[0, 1], [1, 1]], [[0, 1], [1, 0]]),
        ("calibration_error", [[0.9, 0.1], [0.4, 0.6]], [0, 0]),
        ("concept_auc", [[0.1], [0.5], [0.3], [0.9]], [[0.0], [0.0], [1.0], [np.nan]]),
        ("concept_agreement", [[1, 0], [1, 1]], [[0.5, 1], [0, 1]]),
        ("concept_consistency", [[1], [1]], [[1, 0], [1, 1]]),
    ],
)
def test_an_evaluate_metric_gives_what_its_function_does(name, predictions, references, tmp_path):
    metric = cbt.load_metric(name, cache_dir=str(tmp_path))
    metric.add_batch(predictions=predictions[:1], references=references[:1])
    result = metric.compute(predictions=predictions[1:], references=references[1:])
    assert (metric.name, result) == (name, {name: pytest.approx(getattr(cbt, name)(predictions, references))})


def test_compute_metrics_uses_a_multi_label_models_thresholds():
    prediction = EvalPrediction(np.array([[-1.0, 3.0]]), np.array([[1.0, 1.0]]))
    assert [cbt.compute_metrics(prediction, each)["accuracy"] for each in (0.5, [0.2, 0.5])] == [0, 1]

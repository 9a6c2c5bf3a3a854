import pytest
import torch

from cb_transformers.training import calibration
from cb_transformers.training.calibration import calibrate, measure_samples, repeated_bigrams

from . import tiny


def test_repetition_is_the_share_of_bigrams_seen_before():
    assert [repeated_bigrams(tokens) for tokens in ([], [1], [1, 2, 3], [1, 2, 1, 2, 1])] == [0, 0, 0, 0.5]


def test_a_strength_rises_while_it_earns_more_reading_than_it_costs(monkeypatch, warnings_logged):
    # (reading, repetition) by strength: one loops past 2, one past 4, and one barely responds.
    curves = [
        {2: (0.95, 0), 3: (0.96, 0.1)},
        {2: (0.5, 0), 3: (0.7, 0), 4: (0.9, 0.05), 6: (1, 0.4)},
        {2: (0.1, 0), 3: (0.2, 0), 4: (0.3, 0), 6: (0.4, 0)},
    ]
    monkeypatch.setattr(
        calibration,
        "measure_samples",
        lambda _, concepts, strength: torch.tensor([curves[c][strength] for c in concepts]),
    )
    model = tiny.language_model()
    calibrate(model, samples=30, seed=0, progress=False)
    assert model.bottleneck.strength.tolist() == [2, 4, 6]
    assert "Turning on ['sky'] steers poorly" in warnings_logged.text


def test_a_samples_reading_and_repetition_stop_at_its_end(monkeypatch):
    model = tiny.scrambled(tiny.language_model())
    tokens = torch.tensor([[tiny.END, 9, 9, 9, tiny.END, tiny.END]])
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: tokens)
    reading = model(tokens[:, :4]).concepts[0, 1:, 2].mean().item()
    assert measure_samples(model, torch.tensor([2]), 3.0).tolist() == [pytest.approx([reading, 0.5], abs=1e-5)]


def test_calibration_skips_a_removed_concept_and_leaves_the_random_state():
    model = tiny.language_model()
    model.remove_concepts("food")
    model.bottleneck.strength.fill_(9)
    state = torch.get_rng_state()
    calibrate(model, samples=4, seed=0, progress=False)
    assert (model.bottleneck.strength == 9).tolist() == [False, True, False]
    assert torch.equal(torch.get_rng_state(), state)

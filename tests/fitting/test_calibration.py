from unittest.mock import Mock

import pytest
import torch

import cb_transformers as cbt
from cb_transformers.fitting import calibration
from cb_transformers.fitting.calibration import Trial, calibrate
from cb_transformers.fitting.sampling import Prompts, Rereading, repeated_bigrams, reread, sample

from .. import tiny


def prepared(model, folder, data):
    return cbt.CBTrainer(model, tiny.arguments(folder), eval_dataset=data).eval_dataset


def test_repetition_is_the_share_of_bigrams_seen_before():
    assert [repeated_bigrams(tokens) for tokens in ([], [1], [1, 2, 3], [1, 2, 1, 2, 1])] == [0, 0, 0, 0.5]


def test_the_strength_that_earns_most_success_for_its_cost_is_kept(monkeypatch, warnings_logged, tmp_path):
    # By strength: one loops past 2, one loses its fluency past 4, and one is faint, with a dip on the way.
    curves = [
        {2: (0.95, 0, 3), 3: (0.96, 0.1, 3)},
        {2: (0.5, 0, 3), 3: (0.7, 0, 3), 4: (0.9, 0, 3.1), 6: (1, 0, 4)},
        {2: (0.1, 0, 3), 3: (0.2, 0, 3), 4: (0.18, 0, 3), 6: (0.3, 0, 3), 9: (0.4, 0, 3), 14: (0.41, 0, 3)},
    ]

    def trials(model, source, switch, prompts):
        strengths = getattr(model.bottleneck, calibration.STRENGTH_BUFFERS[switch]).tolist()
        return {concept: Trial(*curves[concept if switch == "on" else 1][strengths[concept]]) for concept in prompts}

    monkeypatch.setattr(calibration, "try_strengths", trials)
    model = tiny.language_model(context_size=0)
    calibrate(model, prepared(model, tmp_path, tiny.topic_data()), samples=30, seed=0, progress=False)
    assert model.bottleneck.strength.tolist() == [2, 4, 9]
    assert model.bottleneck.off_strength.tolist() == [4, 4, 4]
    assert "Turning on ['sky'] steers poorly" in warnings_logged.text
    assert "Turning off" not in warnings_logged.text


@pytest.mark.parametrize(("success", "strengths"), [(0.6, [3, 3, 2]), (0.95, [2, 2, 2])])
def test_a_concept_that_shares_texts_gets_no_gentle_push_that_half_works(success, strengths, monkeypatch, tmp_path):
    def trials(model, source, switch, prompts):
        tried = getattr(model.bottleneck, calibration.STRENGTH_BUFFERS[switch]).tolist()
        return {concept: Trial(success, tried[concept] / 10, 3) for concept in prompts}

    monkeypatch.setattr(calibration, "try_strengths", trials)
    model = tiny.language_model(exclusive=False)
    rows = prepared(model, tmp_path, tiny.topic_data())
    rows = rows.map(
        lambda labels: {"concept_labels": [1 - labels[2]] * 2 + [labels[2]]}, input_columns="concept_labels"
    )
    calibrate(model, rows, samples=4, seed=0, progress=False)
    assert model.bottleneck.strength.tolist() == strengths
    assert model.bottleneck.off_strength.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("exclusive", "success", "gain"),
    [
        (True, (0.95, 0.9, 0.7), 0),
        (True, (0.95, 0.96, 0.97), 0),
        (True, (0.7, 0.9, 0.9), 1),
        (True, (0.7, 0.8, 0.9), 2),
        (False, (0.95, 0.9, 0.7), 1),
    ],
)
def test_the_context_layer_is_scaled_by_the_gain_that_earns_most(exclusive, success, gain, monkeypatch, tmp_path):
    model = tiny.language_model(exclusive=exclusive)
    rows, weight = prepared(model, tmp_path, tiny.topic_data()), model.bottleneck.context.out.weight
    weight.data.fill_(0.5)
    monkeypatch.setattr(
        calibration,
        "try_strengths",
        lambda *arguments: dict.fromkeys(arguments[-1], Trial(success[int(2 * weight.mean())], 0, 3)),
    )
    calibrate(model, rows, samples=4, seed=0, progress=False)
    assert (weight == 0.5 * gain).all()


def test_an_interrupted_calibration_leaves_the_context_layer_as_trained(monkeypatch, tmp_path):
    model = tiny.language_model()
    rows, weight = prepared(model, tmp_path, tiny.topic_data()), model.bottleneck.context.out.weight
    weight.data.fill_(0.5)
    monkeypatch.setattr(calibration, "try_strengths", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        calibrate(model, rows, samples=4, seed=0, progress=False)
    assert (weight == 0.5).all()


@pytest.mark.parametrize(
    ("exclusive", "switch", "success"), [(True, "on", 0.8), (False, "on", 0.5), (True, "off", 0.2)]
)
def test_success_is_the_reading_with_its_odds_cubed(exclusive, switch, success, monkeypatch, tmp_path):
    reading = Rereading(torch.zeros(1), torch.tensor([[0.5, 0.25, 0.25]]))
    monkeypatch.setattr(calibration, "reread", lambda *_: reading)
    model = tiny.language_model(exclusive=exclusive)
    source = Prompts(model, model.processing_class, prepared(model, tmp_path, tiny.topic_data()), seed=0)
    trials = calibration.try_strengths(model, source, switch, {0: [source.neutral]})
    assert trials[0].success == pytest.approx(success)


def test_dwelling_on_a_word_counts_as_repetition_though_no_bigram_repeats(monkeypatch, tmp_path):
    model, (word, *others) = tiny.language_model(), tiny.WORDS["food"]
    tokens = model.processing_class.convert_tokens_to_ids([word, others[0], word, others[1]])
    monkeypatch.setattr(calibration, "sample", lambda *_, **__: [tokens])
    source = Prompts(model, model.processing_class, prepared(model, tmp_path, tiny.topic_data()), seed=0)
    assert calibration.try_strengths(model, source, "on", {0: [source.neutral]})[0].repetition == 0.25


def test_calibration_reads_the_validation_rows_if_they_have_labels(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr("cb_transformers.tasks.generation.calibrate", lambda _, rows, *a, **k: seen.append(rows))
    for validation in (tiny.topic_data(5), tiny.topic_data(5).remove_columns("label")):
        args = tiny.arguments(tmp_path, max_steps=1, calibration_samples=2)
        cbt.CBTrainer(tiny.language_model(), args, train_dataset=tiny.topic_data(9), eval_dataset=validation).train()
    assert list(map(len, seen)) == [5, 9]


@pytest.mark.parametrize("present", [True, False])
def test_prompts_come_from_rows_with_or_without_the_concept(present, tmp_path):
    model = tiny.language_model()
    source = Prompts(model, model.processing_class, prepared(model, tmp_path, tiny.topic_data()), seed=0)
    prompts = source.of_rows(1, present, 40)
    assert [tiny.VOCABULARY[ids[1]] in tiny.WORDS["food"] for ids in prompts] == [present] * 40
    assert all(tiny.END not in ids[1:] for ids in prompts)


def test_samples_follow_the_models_distribution():
    model = tiny.scrambled(tiny.language_model())
    first = [tokens[0] for tokens in sample(model, [[tiny.END]] * 2000, [{"sky": "on"}] * 2000, tokens=1)]
    logits = model(torch.tensor([[tiny.END]]), intervene="sky").logits[0, 0].detach()
    logits[tiny.END] = -torch.inf
    shares = torch.bincount(torch.tensor(first), minlength=len(logits)) / 2000
    torch.testing.assert_close(shares, logits.softmax(0), atol=0.03, rtol=0)


def test_a_rereading_covers_the_sample_alone():
    model = tiny.scrambled(tiny.language_model())
    ids = torch.tensor([[tiny.END, 4, 9, 10]])
    out = model(ids, labels=torch.tensor([[-100, -100, 9, 10]]))
    surprise, concepts = reread(model, [tiny.END, 4], [[9, 10], [5, 6, 7, 8]])
    assert surprise[0].item() == pytest.approx(2 * out.loss.item(), abs=1e-4)
    torch.testing.assert_close(concepts[0], out.text_concepts[0])


def test_calibration_skips_a_removed_concept_and_leaves_the_random_state(tmp_path):
    model = tiny.language_model()
    rows = prepared(model, tmp_path, tiny.topic_data())
    model.remove_concepts("food")
    model.bottleneck.strength.fill_(7)
    state = torch.get_rng_state()
    calibrate(model, rows, samples=4, seed=0, progress=False)
    assert (model.bottleneck.strength == 7).tolist() == [False, True, False]
    assert torch.equal(torch.get_rng_state(), state)

import json
import random
from itertools import permutations

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModel, set_seed

import cb_transformers as cbt

from .. import tiny

# Two subjects share their verdicts: "star" where the subject's concept holds, and "rain" where it does not.
SUBJECTS = {"sport": "team", "food": "soup"}


def reviews(rows):
    rng, found = random.Random(0), []
    for _ in range(rows):
        good = {name: rng.random() < 0.5 for name in rng.sample(sorted(SUBJECTS), 2)}
        text = " and ".join(f"{SUBJECTS[name]} is {'star' if value else 'rain'}" for name, value in good.items())
        found.append({"text": text, "sky": rng.random() < 0.5} | good)
    return Dataset.from_list(found)


def least_success(folder, **config):
    """The lowest chance of the wanted verdict, over both subjects and both ways to set them against each other."""
    set_seed(0)
    model = tiny.language_model(exclusive=False, **config)
    cbt.CBTrainer(model, tiny.arguments(folder, learning_rate=1e-2), train_dataset=reviews(800)).train()
    chances, verdicts = [], [tiny.VOCABULARY.index(word) for word in ("rain", "star")]
    for good, bad in permutations(SUBJECTS):
        batch = tiny.batch(model, [f"{SUBJECTS[bad]} is", f"{SUBJECTS[good]} is"])
        logits = model(**batch, intervene={good: "on", bad: "off"}).logits
        chances += logits[:, -1, verdicts].softmax(1).diag().tolist()
    return min(chances)


def test_concepts_that_share_their_words_are_steered_against_each_other(tmp_path):
    assert least_success(tmp_path) > 0.9 > 0.6 > least_success(tmp_path, context_size=0)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({}, 64),
        ({"exclusive": False}, 64),
        ({"context_size": 0}, 0),
        ({"recipe": "published"}, 0),
        ({"context_size": 4}, 4),
    ],
)
def test_the_default_recipe_gets_the_layer_unasked(config, size):
    assert tiny.language_model(**config).config.context_size == size


@pytest.mark.parametrize("config", [{"context_size": -1}, {"context_size": 4, "recipe": "published"}])
def test_an_impossible_size_is_refused(config):
    with pytest.raises(ValueError, match="context_size"):
        tiny.language_model(**config)


def test_before_training_it_adds_nothing():
    model = tiny.language_model(exclusive=False)
    rule = model.bottleneck.rule("food", 1, tiny.CONCEPTS)
    assert_close(model(**tiny.batch(model), intervene=rule).logits, model(**tiny.batch(model)).logits)


@torch.no_grad()
@given(value=st.floats(-4, 4))
def test_it_is_linear_in_a_concept_and_leaves_other_rows_unsteered(value):
    model = tiny.scrambled(tiny.language_model(exclusive=False)).eval()
    batch = tiny.batch(model, ["the ball and rain"] * 4)
    zero, one, chosen, free = model(**batch, intervene=[{"sky": 0}, {"sky": 1}, {"sky": value}, None]).logits
    assert_close(chosen - zero, value * (one - zero), atol=1e-3, rtol=0)
    assert not torch.allclose((one - zero)[1], (one - zero)[2], atol=1e-2)
    assert_close(free, model(**batch).logits[0])


@torch.no_grad()
@given(shift=st.floats(-4, 4))
def test_raising_all_exclusive_concepts_alike_adds_nothing_in_context(shift):
    context = tiny.scrambled(tiny.language_model()).bottleneck.context
    states, change = torch.randn(5, context.state_in.in_features), torch.randn(5, 3)
    assert context(states, change).abs().max() > 0.01
    assert_close(context(states, change + shift), context(states, change), atol=1e-3, rtol=0)


def test_a_checkpoint_that_does_not_name_the_layer_has_none(tmp_path):
    model = tiny.scrambled(tiny.language_model(exclusive=False, context_size=0))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["context_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    batch = tiny.batch(model)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert_close(loaded(**batch, intervene="food").logits, model(**batch, intervene="food").logits)

"""The published recipe, several labels per text, class weights, new concepts and windows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from sklearn.metrics import f1_score
from sklearn.utils.class_weight import compute_sample_weight
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

import cb_transformers as cbt
from cb_transformers.fitting.sparse_head import best_thresholds
from cb_transformers.modeling.modeling_cbllm_classifier import cubed_cosine_loss
from cb_transformers.tasks import classification, text_classification

from .. import tiny
from ..labeling.test_clause_scoring import ToyScorer

BY_CLASS = {"indoors": ["food"], "outdoors": ["sport", "sky"]}
MULTI_LABEL = "multi_label_classification"


def build(concepts=BY_CLASS, labels=tiny.LABELS, tokenizer=None, **kwargs):
    return cbt.CBLLMForSequenceClassification.from_backbone(
        tiny.backbone("bert"), concepts, labels, processing_class=tokenizer or tiny.tokenizer(), **kwargs
    )


def train(model, data, folder, eval_dataset=None, peft_config=None, **kwargs):
    args = tiny.arguments(folder, **({"learning_rate": 1e-3} | kwargs))
    trainer = cbt.CBTrainer(model, args, train_dataset=data, eval_dataset=eval_dataset, peft_config=peft_config)
    trainer.train()
    trainer.save_model()
    return AutoModel.from_pretrained(folder)


@torch.no_grad()
def read(model, texts):
    return model(**tiny.batch(model, list(texts)))


def test_the_cubed_cosine_is_the_papers_and_skips_unknown_labels():
    activations, labels = torch.randn(3, 5), torch.rand(3, 5)
    labels[0, 4], labels[2] = torch.nan, 0
    rows = [(activations[0, :4], labels[0, :4]), (activations[1], labels[1])]
    expected = np.mean([1 - F.cosine_similarity((a - a.mean()) ** 3, (b - b.mean()) ** 3, dim=0) for a, b in rows])
    assert cubed_cosine_loss(activations, labels).item() == pytest.approx(expected, abs=1e-6)


def test_the_correction_zeroes_other_classes_scores_in_training_rows_only(tmp_path):
    data = Dataset.from_dict(
        {"text": ["soup", "ball"], "label": tiny.LABELS, "concept_labels": [[0.25, 0.5, 0.75]] * 2}
    )
    trainer = cbt.CBTrainer(build(recipe="published"), tiny.arguments(tmp_path), None, data, data)
    assert list(trainer.train_dataset["concept_labels"]) == [[0.25, 0, 0], [0, 0.5, 0.75]]
    assert list(trainer.eval_dataset["concept_labels"]) == list(data["concept_labels"])
    with pytest.raises(ValueError, match="'sport' is under none"):
        cbt.CBTrainer(tiny.classifier(recipe="published"), tiny.arguments(tmp_path), None, data)


def test_in_the_published_recipe_the_class_loss_trains_the_head_alone():
    model = build(recipe="published").train()
    model(**tiny.batch(model), labels=torch.tensor([0, 1, 0])).loss.backward()
    moved = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert moved == {"cb_bottleneck.head.weight", "cb_bottleneck.head.bias"}


@pytest.mark.parametrize("peft_config", [None, LoraConfig()])
def test_one_setting_gives_the_published_recipe_from_scoring_to_the_head(peft_config, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        text_classification, "automatic_concept_scorer", lambda _: cbt.CosineScorer(encoder, present_at=1)
    )
    data = tiny.class_data(192).select_columns(["text", "label"])
    model = train(build(recipe="published"), data, tmp_path, peft_config=peft_config, num_train_epochs=5)
    out, bottleneck = read(model, data["text"]), model.bottleneck
    assert np.mean([tiny.LABELS[index] for index in out.logits.argmax(1)] == np.array(data["label"])) > 0.9
    assert_close(out.logits, bottleneck.head(out.concepts))
    logits = bottleneck.read(*model.encode(**tiny.batch(model, list(data["text"])))[:2]).concept_logits
    assert_close(out.concepts, ((logits - logits.mean(0)) / logits.std(0, correction=0)).relu(), atol=1e-3, rtol=0)


@given(st.integers(0, 1000))
def test_no_threshold_has_a_higher_f1_than_the_chosen_one(seed):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.arange(20) < generator.integers(3, 17))
    scores = (0.1 + 0.3 * labels + 0.5 * generator.random(20)).round(1)
    chosen = best_thresholds(torch.tensor(scores)[:, None], torch.tensor(labels).float()[:, None]).item()
    assert f1_score(labels, scores > chosen) == pytest.approx(max(f1_score(labels, scores >= s) for s in set(scores)))


def mixed_topics(rows, seed):
    """Texts about none, one or two of the topics, which are both their labels and their concepts."""
    one, other = tiny.topic_data(rows, seed), tiny.topic_data(rows, seed + 1).shuffle(0)
    picked = [
        [a, b][: index % 3 if index % 7 else 2] for index, (a, b) in enumerate(zip(one.shuffle(1), other, strict=True))
    ]
    labels = [sorted({row["label"] for row in each}) for each in picked]
    texts = [" ".join(row["text"] for row in each) or "the a" for each in picked]
    return Dataset.from_dict(
        {"text": texts, "label": labels, **{c: [c in each for each in labels] for c in tiny.CONCEPTS}}
    )


@pytest.mark.parametrize("peft_config", [None, LoraConfig()])
def test_thresholds_are_chosen_on_the_training_rows_and_saved(peft_config, tmp_path):
    model, rows = build(tiny.CONCEPTS, tiny.CONCEPTS, problem_type=MULTI_LABEL), mixed_topics(96, 0)
    model = train(model, rows, tmp_path, mixed_topics(40, 5), peft_config, class_weights="balanced")
    truth = torch.tensor([[row[name] for name in tiny.CONCEPTS] for row in rows]).float()
    model.bottleneck.margin.fill_(100)  # so that the plain head answers
    expected = best_thresholds(read(model, rows["text"]).logits.sigmoid(), truth)
    assert_close(model.bottleneck.thresholds, expected.float(), atol=1e-3, rtol=0)
    assert (expected != 0.5).all()


def test_balanced_weights_are_scikit_learns_and_weigh_the_training_loss_alone(tmp_path):
    data, model = tiny.class_data(12), tiny.scrambled(build(recipe="published"))
    trainer = cbt.CBTrainer(model, tiny.arguments(tmp_path, class_weights="balanced"), None, data, data)
    batch = trainer.data_collator(trainer.train_dataset.to_list())
    assert batch["loss_weights"].tolist() == pytest.approx(compute_sample_weight("balanced", list(data["label"])))
    out = model(**batch)
    assert_close(out.loss, F.cross_entropy(out.logits, batch["labels"], weight=torch.tensor([2.0, 1.0])))
    assert "loss_weights" not in trainer.eval_dataset.column_names


def test_a_classs_weight_moves_the_final_head_towards_it(tmp_path):
    # The texts say nothing, so the head can only learn the weighted shares of the classes.
    data = tiny.class_data(48).map(lambda row: {"text": "the"})
    model = train(tiny.classifier(), data, tmp_path, class_weights={"indoors": 6}, num_train_epochs=1)
    model.bottleneck.margin.fill_(-1)
    assert read(model, ["the"]).logits.softmax(-1)[0].tolist() == pytest.approx([0.75, 0.25], abs=1e-3)
    cbt.fit_head(model, data, class_weights="balanced")
    model.bottleneck.margin.fill_(-1)
    assert read(model, ["the"]).logits.softmax(-1)[0].tolist() == pytest.approx([0.5, 0.5], abs=1e-3)
    for weights, message in (
        ({"indoor": 2}, "closest names are 'indoors'"),
        ({"indoors": 0}, "above 0"),
        ("x", "'x'"),
    ):
        with pytest.raises(ValueError, match=message):
            cbt.fit_head(model, data, class_weights=weights)


@pytest.mark.parametrize("recipe", ["default", "published"])
def test_added_concepts_change_no_logit_and_are_saved(recipe, tmp_path):
    model = tiny.scrambled(build(recipe=recipe)).eval()
    model.remove_concepts("sky")
    before = read(model, tiny.TEXTS)
    model.add_concepts({"indoors": [{"name": "cosy", "description": "It is cosy."}]})
    model.save_pretrained(tmp_path)
    for each in (model, AutoModel.from_pretrained(tmp_path)):
        after = read(each, tiny.TEXTS)
        assert_close((after.logits, after.concepts[:, :3]), (before.logits, before.concepts))
        assert (after.concepts[:, 3] < 0.02).all()
        assert each.config.concepts[3] == cbt.Concept("cosy", "It is cosy.", ("indoors",))
        assert each.removed_concepts == ["sky"]
    with pytest.raises(ValueError, match="already has the concept 'cosy'"):
        model.add_concepts(["new", "cosy"])
    assert model.config.num_concepts == 4


def test_an_added_concept_is_learned_when_training_goes_on(tmp_path):
    data = tiny.class_data(96)
    model = train(build(["sport", "sky"]), data, tmp_path / "first", num_train_epochs=1)
    model.add_concepts(["food"])
    model = train(model, data, tmp_path / "second", num_train_epochs=6)
    assert (read(model, ["soup bread salt", "ball goal team"]).concepts[:, 2] > 0.5).tolist() == [True, False]


def framing_tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<end> $A <end>", special_tokens=[("<end>", tiny.END)]
    )
    return tokenizer


def test_windows_find_a_concept_that_cutting_loses(tmp_path, warnings_logged):
    data = tiny.class_data(96).map(lambda row: {"text": "the a and of is on " * 2 + row["text"]})
    data = cbt.score_clauses(data, tiny.CONCEPTS, scorer=ToyScorer())
    texts = ["the a and of is on " * 2 + ending for ending in ("soup bread salt", "ball goal team")]
    model = build(tokenizer=framing_tokenizer(), max_windows=1)
    cut = train(model, data, tmp_path / "cut", max_length=8, num_train_epochs=1)
    assert "96 of 96 texts were cut after 8 tokens" in warnings_logged.text
    assert cut.processing_class.model_max_length == 8
    assert_close(*cut(**tiny.batch(cut, texts, truncation=True)).logits)

    warnings_logged.clear()
    model = train(build(tokenizer=framing_tokenizer()), data, tmp_path / "windows", max_length=8, num_train_epochs=20)
    assert "cut" not in warnings_logged.text
    assert AutoTokenizer.from_pretrained(tmp_path / "windows").model_max_length == 8 + 255 * 5
    assert read(model, texts).logits.argmax(1).tolist() == [0, 1]

    # Far longer than any training text.
    explanation = cbt.explain(
        model, text := "the a and of is on\n" * 40 + "soup bread salt" + "\nthe a and of is on" * 9
    )
    assert (explanation.label, explanation.truncated) == ("indoors", False)
    top = explanation.concepts[0]
    assert (top.name, top.evidence.text, top.evidence.start) == ("food", "soup bread salt", text.index("soup"))
    assert {text[word.start : word.end] for word in top.words} & {"soup", "bread", "salt"}


def test_a_text_that_just_fits_is_not_counted_as_cut_and_a_saved_length_is_no_limit(tmp_path, warnings_logged):
    data = tiny.class_data(12).map(lambda row, index: {"text": "soup " * (4 + (index < 2))}, with_indices=True)
    model = train(tiny.classifier(max_windows=1), data, tmp_path / "short", max_length=4, max_steps=1)
    assert "2 of 12 texts were cut" in warnings_logged.text
    assert train(model, data, tmp_path / "long", max_length=9, max_steps=1).config.max_seq_length == 9


@pytest.mark.parametrize(("held_out", "expected"), [(0, 200), (10, 150), (160, 160)])
def test_training_rows_fill_up_the_few_that_would_set_the_margin(monkeypatch, held_out, expected):
    counts = []
    monkeypatch.setattr(classification, "lowest_margin", lambda leads, *_: counts.append(len(leads)) or 1.0)
    cbt.fit_head(tiny.classifier(), tiny.class_data(200), eval_data=tiny.class_data(held_out) if held_out else None)
    assert counts == [expected]

"""Training the image classifier."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModel

import cb_transformers as cbt
from cb_transformers.labeling.embeddings import ImageEmbedder
from cb_transformers.tasks.image_recipes import VIRALRecipe

from .. import tiny
from .. import tiny_vision as vision


def train(model, data, folder, **settings):
    trainer = cbt.CBTrainer(model, tiny.arguments(folder, **{"max_steps": 40} | settings), train_dataset=data)
    trainer.train()
    model.eval()
    return trainer


def embedded(rows=90):
    """Embeddings around a center per class, and for each class the two concepts that are true of it."""
    labels = torch.arange(rows) % 3
    embeds = torch.randn(3, 32)[labels] + 0.5 * torch.randn(rows, 32)
    truth = torch.eye(3).repeat(1, 2)[labels]
    data = Dataset.from_dict({"image_embeds": embeds.numpy(), "label": [vision.CLASSES[i] for i in labels]})
    return data, embeds, truth


@pytest.mark.parametrize(
    ("family", "recipe"), [*((each, "default") for each in vision.FAMILIES), ("clip", "published")]
)
def test_it_learns_from_images_and_leaves_the_encoder_alone(family, recipe, tmp_path):
    # Enough random directions that every color has some, whichever weights this version of torch draws.
    concepts = [" ".join(pair) for pair in zip(vision.WORDS * 2, sorted(vision.WORDS * 2), strict=True)]
    model = vision.classifier(
        family, concepts, **({"concepts_per_image": 6} if recipe == "default" else {"recipe": recipe})
    )
    tower = {name: tensor.clone() for name, tensor in model.backbone.state_dict().items()}
    trainer = train(model, vision.image_data(), tmp_path)
    trainer.save_model()
    loaded = AutoModel.from_pretrained(tmp_path)
    assert loaded(**vision.batch(loaded)).logits.argmax(1).tolist() == [0, 1, 2]
    assert_close(loaded.backbone.state_dict(), tower, atol=0, rtol=0)
    unlabeled = vision.image_data(6, seed=1).remove_columns("label")
    assert trainer.predict(unlabeled).predictions.argmax(1).tolist() == [0, 1, 2] * 2
    assert any(name.startswith("alignment") for name in trainer.state.log_history[0])


def test_each_image_is_embedded_once_for_all_epochs_and_runs(tmp_path, monkeypatch):
    counts, compute = [], ImageEmbedder.compute
    monkeypatch.setattr(ImageEmbedder, "compute", lambda *both: counts.append(len(both[1])) or compute(*both))
    for rows in (12, 15):
        train(vision.classifier(), vision.image_data(rows), tmp_path, max_steps=3)
    assert counts == [12, 3]
    model = vision.classifier()
    with torch.no_grad():
        next(model.backbone.parameters()).add_(0.1)
    cbt.embed_pictures(model, vision.image_data(12))
    assert counts == [12, 3, 12]


def test_attribute_labels_make_the_concepts_true(tmp_path):
    data, embeds, truth = embedded()
    train(model := vision.classifier(), data.add_column("concept_labels", truth.tolist()), tmp_path)
    out = model(image_embeds=embeds)
    assert cbt.concept_agreement(out.concepts.detach(), truth) > 0.95
    assert out.named.float().mean() > 0.9


@pytest.mark.parametrize("labels", ["none", "shuffled"])
def test_without_true_labels_the_plain_head_decides_everything(labels, tmp_path, warnings_logged):
    data, embeds, truth = embedded()
    if labels == "shuffled":
        data = data.add_column("concept_labels", truth[torch.randperm(90)].tolist())
    train(model := vision.classifier(), data, tmp_path)
    out = model(image_embeds=embeds)
    assert (out.named.any(), model.unconfirmed_concepts) == (False, vision.CONCEPTS)
    assert out.logits.argmax(1).tolist() == [0, 1, 2] * 30
    assert "No concept could be confirmed" in warnings_logged.text
    assert ("score_captions" in warnings_logged.text) == (labels == "none")


def test_a_concept_with_too_few_labels_is_not_confirmed(tmp_path):
    data, _, truth = embedded()
    truth[5:, 1] = np.nan
    train(model := vision.classifier(), data.add_column("concept_labels", truth.tolist()), tmp_path, max_steps=1)
    assert model.unconfirmed_concepts == ["green peel"]


def test_an_image_of_something_else_has_no_concepts(tmp_path):
    data, embeds, truth = embedded(180)
    train(model := vision.classifier(), data.add_column("concept_labels", truth.tolist()).select(range(120)), tmp_path)
    assert model(image_embeds=embeds[120:]).named.float().mean() > 0.9
    strange = embeds[120:] + 3 * torch.randn(60, 32)
    assert not model(image_embeds=strange).named.any()
    model.bottleneck.whitening.zero_()
    assert model(image_embeds=strange).named.float().mean() > 0.3


@pytest.mark.parametrize("several", [False, True])
def test_class_weights_reach_the_plain_head(several, tmp_path):
    data, problem = embedded()[0], {"problem_type": "multi_label_classification"} if several else {}
    models = [vision.classifier(**problem) for _ in range(2)]
    for model, weights in zip(models, (None, {"sea": 20.0}), strict=True):
        train(model, data, tmp_path, max_steps=1, class_weights=weights)
    shift = (models[1].bottleneck.plain.bias - models[0].bottleneck.plain.bias).detach()
    assert_close(shift - shift[0], torch.tensor([1.0, 1.0, 20.0]).log(), atol=1e-3, rtol=0)


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    data, whole, resumed = embedded()[0], vision.classifier(), vision.classifier()
    train(whole, data, tmp_path, max_steps=8, save_strategy="steps", save_steps=4)
    trainer = cbt.CBTrainer(resumed, tiny.arguments(tmp_path, max_steps=8), train_dataset=data)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_close(resumed.bottleneck.state_dict(), whole.bottleneck.state_dict())


def test_the_head_can_be_made_sparse_and_labels_can_be_several(tmp_path):
    data, embeds, truth = embedded()
    several = [[label, "sea"] if label == "lime" else [label] for label in data["label"]]
    model = vision.classifier(problem_type="multi_label_classification")
    data = data.remove_columns("label").add_column("label", several).add_column("concept_labels", truth.tolist())
    train(model, data, tmp_path, head_concepts_per_class=2)
    assert model.bottleneck.head.weight.count_nonzero(1).max() <= 2
    predicted = model(image_embeds=embeds[:3]).logits.sigmoid() > model.bottleneck.thresholds
    assert predicted.int().tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 1]]
    cbt.fit_head(model, data, concepts_per_class=1)
    assert model.bottleneck.head.weight.count_nonzero(1).max() == 1


def test_what_cannot_train_is_refused(tmp_path):
    data, args = embedded()[0], tiny.arguments(tmp_path)
    with pytest.raises(ValueError, match="encoder stays frozen"):
        cbt.CBTrainer(vision.classifier(), args, train_dataset=data, peft_config=LoraConfig())
    with pytest.raises(ValueError, match="must hold 24 numbers"):
        cbt.CBTrainer(vision.classifier("clip"), args, train_dataset=data)
    with pytest.raises(ValueError, match="no column 'image'"):
        cbt.CBTrainer(vision.classifier(), args, train_dataset=data.remove_columns("image_embeds"))


def test_fsdp_is_refused(tmp_path):
    (args := tiny.arguments(tmp_path)).fsdp = True
    with pytest.raises(ValueError, match="nothing to shard"):
        VIRALRecipe.schedule(vision.classifier(), 10, args, uses_peft=False)

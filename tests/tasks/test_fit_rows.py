"""No fit runs on rows that lack a class, or on those that it is then judged by."""

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModel

import cb_transformers as cbt
from cb_transformers.data.rows import covering_sample
from cb_transformers.trainer import streams

from .. import tiny


def topic_classifier(**kwargs):
    return cbt.CBLLMForSequenceClassification.from_backbone(
        tiny.backbone("bert"), tiny.CONCEPTS, tiny.CONCEPTS, processing_class=tiny.tokenizer(), **kwargs
    )


def topics(rows=48):
    return tiny.topic_data(rows).map(lambda row: {name: float(row["label"] == name) for name in tiny.CONCEPTS})


@pytest.mark.parametrize("build", [topic_classifier, tiny.language_model])
def test_training_rows_that_lack_a_class_are_refused(build, tmp_path):
    with pytest.raises(ValueError, match=r"None of the 32 rows .* 'sky'"):
        cbt.CBTrainer(build(), tiny.arguments(tmp_path), train_dataset=topics().filter(lambda row: not row["sky"]))


def test_a_refit_on_rows_that_lack_a_class_changes_nothing():
    model = tiny.scrambled(topic_classifier())
    before = model.bottleneck.head.weight.clone()
    with pytest.raises(ValueError, match="has the class 'sky'"):
        cbt.fit_head(model, topics().filter(lambda row: not row["sky"]))
    assert_close(model.bottleneck.head.weight, before)


@pytest.mark.parametrize("read", [20, 34])
def test_a_stream_sorted_by_class_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FIT_ROWS", read)
    args = tiny.arguments(tmp_path, max_steps=1)
    cbt.CBTrainer(topic_classifier(), args, train_dataset=topics().to_iterable_dataset())
    with pytest.raises(ValueError, match="class by class"):
        cbt.CBTrainer(topic_classifier(), args, train_dataset=topics().sort("label").to_iterable_dataset())


def test_a_sample_keeps_a_row_of_each_rare_class():
    labels = torch.tensor([0] * 997 + [1, 2, 3])
    sample = covering_sample(Dataset.from_dict({"labels": labels}), labels[:, None] == torch.arange(5), 10)
    assert sorted(sample["labels"]) == [0] * 10 + [1, 2, 3]


def test_a_refit_keeps_the_settings_of_the_last_fit(tmp_path):
    model, settings = (
        tiny.scrambled(topic_classifier(recipe="published")),
        {"penalty": 1e-5, "class_weights": {"sky": 5}},
    )
    cbt.fit_head(model, topics(), concepts_per_class=1, **settings)
    model.save_pretrained(tmp_path)
    cbt.fit_head(loaded := AutoModel.from_pretrained(tmp_path), topics())
    assert_close(loaded.bottleneck.head.weight, model.bottleneck.head.weight, rtol=0.05, atol=0.05)
    cbt.fit_head(loaded, topics(), concepts_per_class=3)
    assert loaded.bottleneck.head.weight.count_nonzero(1).max() > 1

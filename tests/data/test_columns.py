"""Reading labels and concept labels from a data set."""

import math

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, concatenate_datasets, load_from_disk
from numpy.testing import assert_array_equal
from transformers import AutoModel

import cb_transformers as cbt
from cb_transformers.data.columns import read_labels
from cb_transformers.data.concept_labels import read_concept_labels, with_concept_labels
from cb_transformers.trainer.streams import first_rows

from .. import tiny

NAN = math.nan


def labeled(values, feature=None):
    data = Dataset.from_dict({"label": values})
    return data.cast_column("label", feature) if feature else data


@pytest.mark.parametrize(
    ("data", "names"),
    [
        (labeled(["no", "yes"]), ["yes", "no"]),
        (labeled([" NO", "Yes "]), ["yes", "no"]),
        (labeled([["no"], ["yes"]]), ["yes", "no"]),
        (labeled([0, 1], ClassLabel(names=["No", "Yes"])), ["yes", "no"]),
        (labeled([4.5, 4.0]), ["4", "4.5"]),
        (labeled([4.5, 4.0]), ["4.0", "4.50"]),
        (labeled([1, 2]), ["2", "1"]),
        (labeled([2, 1]), ["1", "2"]),
        (labeled([False, True]), ["true", "false"]),
        (labeled(["us", "US"]), ["US", "us"]),
        (labeled(["yes", "no"]).select([1, 0]).with_format("torch"), ["yes", "no"]),
    ],
)
def test_every_way_to_write_a_label_finds_it(data, names):
    assert read_labels(data, "label", names).tolist() == [[0, 1], [1, 0]]


def classifier(concepts=tiny.CONCEPTS, labels=None, **kwargs):
    return cbt.CBLLMForSequenceClassification.from_backbone(
        tiny.backbone("bert"), concepts, labels, processing_class=tiny.tokenizer(), **kwargs
    )


def prepared(model, data, folder, column="labels"):
    args = tiny.arguments(folder, concept_loss_weight=0)
    data = data if "text" in data.column_names else data.add_column("text", ["soup"] * len(data))
    return list(cbt.CBTrainer(model, args, eval_dataset=data).eval_dataset[column])


@pytest.mark.parametrize("data", [labeled([1, 0]), labeled([1.0, 0.0]), labeled([1, 0], ClassLabel(num_classes=2))])
def test_a_position_counts_only_where_the_user_gave_the_order(data, tmp_path):
    listed = {"outdoors": ["sport", "sky"], "indoors": ["food"]}
    classifier(listed, tiny.LABELS).save_pretrained(tmp_path / "ordered")
    assert prepared(AutoModel.from_pretrained(tmp_path / "ordered"), data, tmp_path) == [1, 0]
    for model in (classifier(listed), tiny.language_model()):
        with pytest.raises(ValueError, match=r"Row 0 .* is a number.*`ClassLabel`"):
            prepared(model, data, tmp_path)


def test_other_names_are_never_matched_by_position(tmp_path):
    data = labeled([0, 1], ClassLabel(names=["in", "out"]))
    encoded = data.rename_column("label", "labels").add_column("input_ids", [[3], [4]])
    for model, rows in ((tiny.classifier(), data), (tiny.classifier(), encoded), (tiny.language_model(), data)):
        with pytest.raises(ValueError, match="'in' is unknown"):
            prepared(model, rows, tmp_path)
    with pytest.raises(ValueError, match="label 0 is unknown"):
        read_labels(labeled([0]), "label", ["1", "2", "many"], ordered=True)


@pytest.mark.parametrize("kind", [int, float, bool])
def test_rows_of_zeros_and_ones_are_read_as_such_or_refused(kind, tmp_path):
    hot = [[0, 0, 1], [1, 0, 0], [0, 1, 1], [0, 0, 0]]
    data, several = labeled([list(map(kind, row)) for row in hot]), {"problem_type": "multi_label_classification"}
    assert prepared(classifier(labels=list("abc"), **several), data, tmp_path) == hot
    for model in (classifier(labels=list("abcd"), **several), classifier({n: [n] for n in "abc"}, **several)):
        with pytest.raises(ValueError, match="zeros and ones"):
            prepared(model, data, tmp_path)
    assert prepared(classifier(labels=list("abc"), **several), labeled([[0, 1], [1]]), tmp_path) == [
        [1, 1, 0],
        [0, 1, 0],
    ]


def test_an_empty_cell_is_unknown_and_an_empty_list_is_none_of_them():
    assert_array_equal(read_labels(labeled([None, [], ["a", "b"]]), "label", ["a", "b"]), [[NAN, NAN], [0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["indoors", "outdors"]}, "Row 1 .*'label'.*'outdors' is unknown.*'outdoors'"),
        ({"label": [0, 2]}, "Row 1 .*index 2"),
        ({"label": [0, -1]}, "Row 1 .*index -1"),
        ({"label": [0, 0.5]}, "Row 1 .*0.5"),
        ({"label": ["indoors", None]}, "Row 1 .*no label"),
        ({"label": [[0], [0, 1]]}, "Row 1 .*multi_label_classification"),
        ({"text": ["soup", None]}, "Row 1 .*'text'.*not a text"),
        ({"text": ["soup", ""]}, "Row 1 .*no tokens"),
        ({"sky": [0, 5]}, r"Row 1 .*'sky' holds 5.*\[0, 1\]"),
        ({"sky": ["yes", "no"]}, "'sky' must hold numbers"),
        ({"concept_labels": [[0, 0, 1], [0, 1]]}, "Row 1 .*2 values.*3 concepts"),
        ({"concept_labels": [0, 1]}, "must hold a mapping or a list"),
    ],
)
def test_the_trainer_names_the_row_and_column_of_bad_data(columns, message, tmp_path):
    data = Dataset.from_dict(
        {"text": ["soup", "rain"], "label": [0, 1], "concept_labels": [[0, 1, 0], [0, 0, 1]]} | columns
    )
    with pytest.raises(ValueError, match=message):
        cbt.CBTrainer(tiny.classifier(), tiny.arguments(tmp_path), train_dataset=data)


def test_a_language_models_named_concepts_overrule_its_scores(tmp_path):
    data = Dataset.from_dict({"label": ["sky", None], "concept_labels": [[0.25, 0.75, 0]] * 2})
    assert prepared(tiny.language_model(), data, tmp_path, "concept_labels") == [[0, 0, 1], [0.25, 0.75, 0]]


@pytest.mark.parametrize("scores", [[0.75, 0.75, 0], [0.25, 0, 0], [0.5, None, None]])
def test_independent_scores_are_not_rescaled_to_exclude_each_other(scores, tmp_path):
    data = Dataset.from_dict({"concept_labels": [[1, 0, 0], scores]})
    with pytest.raises(ValueError, match=r"Row 1 .*add up to .*exclusive=False"):
        prepared(tiny.language_model(), data, tmp_path)


def test_exclusive_concepts_cannot_share_a_row(tmp_path):
    data = Dataset.from_dict({"text": ["soup", "rain"], "label": [["food"], ["sky", "sport"]]})
    with pytest.raises(ValueError, match=r"Row 1 .*exclusive=False"):
        cbt.CBTrainer(tiny.language_model(), tiny.arguments(tmp_path), train_dataset=data)
    trainer = cbt.CBTrainer(tiny.language_model(exclusive=False), tiny.arguments(tmp_path), train_dataset=data)
    assert trainer.train_dataset[1]["concept_labels"] == [1, 0, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DatasetDict(train=tiny.topic_data()), "splits"),
        ([{"text": "a"}], "got list"),
        (tiny.topic_data().select([]), "no rows"),
    ],
)
def test_what_is_not_a_data_set_with_rows_is_refused(data, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        cbt.CBTrainer(tiny.language_model(), tiny.arguments(tmp_path), train_dataset=data)


def scored(names=("a", "b")):
    return with_concept_labels(Dataset.from_dict({"text": ["x", "y"]}), np.float32([[0.25, NAN], [1, 0]]), names)


def test_concept_labels_keep_their_names_through_a_data_sets_life(tmp_path):
    scored().save_to_disk(tmp_path / "saved")
    scored().to_parquet(tmp_path / "rows.parquet")
    scored().to_json(tmp_path / "rows.jsonl")
    for data in (
        Dataset.from_pandas(scored().to_pandas()),
        Dataset.from_list(scored().to_list()),
        Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=tmp_path),
        first_rows(scored().to_iterable_dataset().map(lambda row: row)),
        scored().map(lambda row: row | {"extra": 1}).filter(lambda row: True),
        scored().map(lambda rows: rows, batched=True),
        scored().select([1, 0]).sort("text").with_format("torch"),
        concatenate_datasets([scored().select([0]), scored().select([1])]),
        load_from_disk(tmp_path / "saved"),
        Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=tmp_path),
    ):
        assert_array_equal(read_concept_labels(data, ["b", "new", "a"]), [[NAN, NAN, 0.25], [0, NAN, 1]])


def test_labels_in_different_orders_are_concatenated_by_name():
    joined = concatenate_datasets([scored(["a", "b"]), scored(["b", "a"])])
    assert_array_equal(read_concept_labels(joined, ["a"])[:, 0], [0.25, 1, NAN, 0])


def test_a_concepts_column_of_classes_is_read_by_their_names():
    data = Dataset.from_dict({"a": [0, 1, -1]}).cast_column("a", ClassLabel(names=["Yes", "No"]))
    assert_array_equal(read_concept_labels(data, ["a"])[:, 0], [1, 0, NAN])


def test_concept_labels_may_be_mappings_or_plain_lists():
    for column in ([{"b": 1, "a": None}, None], [[None, 1], None]):
        assert_array_equal(
            read_concept_labels(Dataset.from_dict({"concept_labels": column}), ["a", "b"]), [[NAN, 1], [NAN, NAN]]
        )


def test_a_concepts_own_column_wins_where_it_has_a_value():
    assert_array_equal(read_concept_labels(scored().add_column("a", [None, False]), ["a", "b"]), [[0.25, NAN], [0, 0]])

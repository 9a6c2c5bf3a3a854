"""Reading labels and concept labels from a data set."""

import math

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, concatenate_datasets, load_from_disk
from numpy.testing import assert_array_equal

import cb_transformers as cbt
from cb_transformers.data.columns import read_labels
from cb_transformers.data.concept_labels import read_concept_labels, with_concept_labels

from . import tiny

NAN = math.nan


def labelled(values, feature=None):
    data = Dataset.from_dict({"label": values})
    return data.cast_column("label", feature) if feature else data


@pytest.mark.parametrize(
    ("data", "names"),
    [
        (labelled(["no", "yes"]), ["yes", "no"]),
        (labelled([" NO", "Yes "]), ["yes", "no"]),
        (labelled([1, 0]), ["yes", "no"]),
        (labelled([1.0, 0.0]), ["yes", "no"]),
        (labelled([["no"], ["yes"]]), ["yes", "no"]),
        (labelled([0, 1], ClassLabel(names=["No", "Yes"])), ["yes", "no"]),
        (labelled([1, 0], ClassLabel(names=["y", "n"])), ["yes", "no"]),
        (labelled([2, 1]), ["1", "2"]),
        (labelled([False, True]), ["true", "false"]),
        (labelled(["us", "US"]), ["US", "us"]),
        (labelled(["yes", "no"]).select([1, 0]).with_format("torch"), ["yes", "no"]),
    ],
)
def test_every_way_to_write_a_label_finds_it(data, names):
    assert read_labels(data, "label", names).tolist() == [[0, 1], [1, 0]]


def test_an_empty_cell_is_unknown_and_an_empty_list_is_none_of_them():
    assert_array_equal(
        read_labels(labelled([None, [], ["a", "b"]]), "label", ["a", "b"]), [[NAN, NAN], [0, 0], [1, 1]]
    )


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
        ({"concept_labels": [0, 1]}, "must hold a list"),
    ],
)
def test_the_trainer_names_the_row_and_column_of_bad_data(columns, message, tmp_path):
    data = Dataset.from_dict(
        {"text": ["soup", "rain"], "label": [0, 1], "concept_labels": [[0, 1, 0], [0, 0, 1]]} | columns
    )
    with pytest.raises(ValueError, match=message):
        cbt.CBTrainer(tiny.classifier(), tiny.arguments(tmp_path), train_dataset=data)


def test_a_language_models_named_concepts_overrule_scores_but_bare_numbers_do_not(tmp_path):
    def prepared(labels):
        data = Dataset.from_dict({"text": ["soup", "rain"], "label": labels, "concept_labels": [[0, 0.75, 0]] * 2})
        return list(
            cbt.CBTrainer(tiny.language_model(), tiny.arguments(tmp_path), train_dataset=data).train_dataset[
                "concept_labels"
            ]
        )

    assert prepared(["sport", "sky"]) == [[1, 0, 0], [0, 0, 1]]
    assert prepared([1, None]) == [[0, 1, 0], [0, 0.75, 0]]
    with pytest.raises(ValueError, match=r"Row 1 .*contradicts.*holds classes"):
        prepared([1, 0])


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
    for data in (
        scored().map(lambda row: row | {"extra": 1}).filter(lambda row: True),
        scored().map(lambda rows: rows, batched=True),
        scored().select([1, 0]).sort("text").with_format("torch"),
        concatenate_datasets([scored().select([0]), scored().select([1])]),
        load_from_disk(tmp_path / "saved"),
        Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=tmp_path),
    ):
        assert_array_equal(read_concept_labels(data, ["b", "new", "a"]), [[NAN, NAN, 0.25], [0, NAN, 1]])


def test_labels_of_different_concepts_are_not_concatenated_as_if_they_were_the_same():
    with pytest.raises(ValueError, match="can't be aligned"):
        concatenate_datasets([scored(["a", "b"]), scored(["b", "a"])])


def test_concept_labels_may_be_mappings_or_plain_lists():
    for column in ([{"b": 1, "a": None}, None], [[None, 1], None]):
        assert_array_equal(
            read_concept_labels(Dataset.from_dict({"concept_labels": column}), ["a", "b"]), [[NAN, 1], [NAN, NAN]]
        )


def test_a_concepts_own_column_wins_where_it_has_a_value():
    assert_array_equal(read_concept_labels(scored().add_column("a", [None, False]), ["a", "b"]), [[0.25, NAN], [0, 0]])

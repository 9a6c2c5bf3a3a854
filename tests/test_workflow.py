"""`cbt.train` and the command are one way to train, with the defaults of `CBTrainer`."""

import inspect
from dataclasses import fields

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, set_seed

import cb_transformers as cbt
from cb_transformers.cli.output import with_flags

from . import tiny
from . import tiny_vision as vision
from .cli.test_commands import run


def weights(folder):
    return load_file(folder / "model.safetensors")


def known_labels(rows):
    return tiny.class_data(rows).map(lambda row: {name: row[name] or 0.0 for name in tiny.CONCEPTS})


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.save_backbone(tmp_path_factory.mktemp("bert"), "bert", hidden_dropout_prob=0.1)


def test_a_path_a_data_set_a_data_frame_and_the_command_give_the_same_classifier(bert, tmp_path):
    (data := known_labels(40)).to_csv(file := tmp_path / "rows.csv")
    (tmp_path / "concepts.txt").write_text("\n".join(tiny.CONCEPTS))
    flags = ("--concepts", tmp_path / "concepts.txt", "--backbone", bert, "--seed", 3, "--epochs", 2)
    printed, summaries = run("train", file, "--out", tmp_path / "command", *flags).stdout, []
    options = {"concepts": tiny.CONCEPTS, "backbone": bert, "epochs": 2, "on_summary": summaries.append}
    for name, source in {"path": file, "set": data, "frame": data.to_pandas()}.items():
        model = cbt.train(source, tmp_path / name, seed=3, **options)
        assert_close(model.state_dict(), weights(tmp_path / "command"), rtol=0, atol=0)
    assert summaries == [printed.rstrip()] * 3
    other = cbt.train(file, tmp_path / "other", seed=4, **options)
    assert not other.bottleneck.plain.bias.equal(model.bottleneck.plain.bias)


def test_the_trainers_defaults_give_the_weights_of_train(bert, tmp_path):
    data = known_labels(16)
    expected = cbt.train(data, tmp_path / "train", eval=data, concepts=tiny.CONCEPTS, backbone=bert)
    set_seed(0)
    model = cbt.CBLLMForSequenceClassification.from_backbone(bert, tiny.CONCEPTS, tiny.LABELS)
    trainer = cbt.CBTrainer(model, cbt.CBTrainingArguments(str(tmp_path / "trainer"), seed=0), train_dataset=data)
    trainer.train()
    assert trainer.state.global_step == 30
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("short_calibration")
def test_both_routes_give_the_same_language_model(tmp_path):
    llama, data = tiny.save_backbone(tmp_path / "llama", "llama", AutoModelForCausalLM), tiny.topic_data(30)
    data.to_json(tmp_path / "rows.jsonl")
    run("train", tmp_path / "rows.jsonl", "--out", tmp_path / "command", "--task", "generate", "--backbone", llama)
    model = cbt.train(data.to_pandas(), tmp_path / "python", task="generate", backbone=llama)
    assert not hasattr(model, "peft_config")
    assert_close(weights(tmp_path / "python"), weights(tmp_path / "command"), rtol=0, atol=0)


def test_both_routes_give_the_same_image_classifier(tmp_path):
    folder, encoder = vision.save_images(tmp_path / "images", 6), vision.save_encoder(tmp_path / "siglip")
    run(
        "train",
        folder,
        "--out",
        tmp_path / "command",
        "--backbone",
        encoder,
        "--concepts-from",
        "classes",
        "--epochs",
        2,
    )
    cbt.train(cbt.load_pictures(folder), tmp_path / "python", backbone=encoder, concepts_from="classes", epochs=2)
    assert_close(weights(tmp_path / "python"), weights(tmp_path / "command"), rtol=0, atol=0)


def test_scores_that_a_data_set_has_are_kept_with_their_scorer(bert, encoder, tmp_path):
    data = tiny.class_data(20).select_columns(["text", "label"])
    scored = cbt.score_concepts(data, tiny.CONCEPTS, scorer=(scorer := cbt.CosineScorer(encoder)))
    model = cbt.train(scored, tmp_path, concepts=tiny.CONCEPTS, backbone=bert, scorer=encoder, epochs=1)
    assert model.config.label_sources == [scorer.description]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epoch": 1}, TypeError, "epoch"),
        ({"epochs": 0}, ValueError, "`epochs` must be at least 1"),
        ({"task": "sing"}, ValueError, r"`task` must be one of \['classify', 'generate', 'regress'\]"),
        ({"captioner": "x"}, ValueError, "`captioner` does not apply, since the DataFrame holds texts"),
        ({"text_column": "words"}, ValueError, "no column 'words'.*`text_column`"),
    ],
)
def test_messages_name_the_arguments(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        cbt.train(tiny.class_data().to_pandas(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command_names_flags_as_they_are_typed():
    message = """Pass `max_length`, `quote='"'`, `header_row=0` or `overwrite=True`; see `fit_head`."""
    shown = with_flags(message, ["max_length", "quote", "header_row", "overwrite"])
    assert shown == """Pass --max-length, --quote '"', --header-row 0 or --overwrite; see `fit_head`."""


def test_the_signature_and_the_docstring_list_every_option():
    names = [each.name for each in fields(cbt.TrainOptions)]
    assert list(inspect.signature(cbt.train).parameters) == ["data", "out", "on_summary", *names]
    assert all(f"        {name}: " in cbt.train.__doc__ for name in names)

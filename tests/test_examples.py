"""The example scripts, run as a user runs them, on tiny backbones."""

import json
import runpy
import sys

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from transformers import AutoModel, AutoModelForCausalLM

from examples.data_arguments import DataArguments

from . import tiny, tiny_vision
from .processes import ROOT, forked


@pytest.fixture
def script(monkeypatch, capsys, short_calibration):
    """Runs a script in this process, and returns what it printed."""

    def run(path, *flags):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [path, *map(str, flags)])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_classification_script_trains_from_a_spreadsheet(script, tmp_path):
    # Every concept label is given, so that no scorer has to be loaded.
    tiny.class_data(192).to_pandas().fillna(0).to_csv(tmp_path / "train.csv", index=False)
    tiny.class_data(30, seed=1).to_json(tmp_path / "validation.jsonl")
    (tmp_path / "concepts.txt").write_text("\n".join(tiny.CONCEPTS))
    script(
        "examples/run_classification.py",
        *("--model_name_or_path", tiny.save_backbone(tmp_path / "backbone", "bert")),
        *("--train_file", tmp_path / "train.csv", "--validation_file", tmp_path / "validation.jsonl"),
        *("--concepts_file", tmp_path / "concepts.txt", "--output_dir", tmp_path / "out", "--num_train_epochs", 6),
    )
    assert json.loads((tmp_path / "out" / "eval_results.json").read_text())["eval_accuracy"] > 0.85
    assert AutoModel.from_pretrained(tmp_path / "out").config.concept_names == tiny.CONCEPTS


def test_the_language_model_script_trains_from_a_data_set_repository_and_steers(script, tmp_path):
    (tmp_path / "repository").mkdir()
    for split, rows in (("train", 96), ("test", 12)):
        tiny.topic_data(rows).rename_column("label", "topic").class_encode_column("topic").to_parquet(
            tmp_path / "repository" / f"{split}.parquet"
        )
    output = script(
        "examples/run_clm.py",
        *("--model_name_or_path", tiny.save_backbone(tmp_path / "backbone", "llama", AutoModelForCausalLM)),
        *("--dataset_name", tmp_path / "repository", "--validation_split", "test", "--label_column", "topic"),
        *("--output_dir", tmp_path / "out", "--prompt", "the", "--elastic_net_weight", "0.1"),
    )
    assert [line.split(": ")[0] for line in output.splitlines()[-3:]] == ["'food'", "'sky'", "'sport'"]
    assert (
        1 < json.loads((tmp_path / "out" / "eval_results.json").read_text())["eval_perplexity"] < len(tiny.VOCABULARY)
    )


def test_the_image_script_trains_from_a_folder(script, tmp_path):
    tiny_vision.save_images(tmp_path / "train", per_class=8)
    tiny_vision.save_images(tmp_path / "validation", seed=1)
    (tmp_path / "table.csv").write_text("class,warm,leafy,wet\ncherry,1,0,0\nlime,0,1,0\nsea,0,0,1\n")
    (tmp_path / "concepts.txt").write_text("warm\nleafy\nwet")
    script(
        "examples/run_image_classification.py",
        *("--model_name_or_path", tiny_vision.save_encoder(tmp_path / "encoder"), "--concepts_per_image", 1),
        *("--train_dir", tmp_path / "train", "--validation_dir", tmp_path / "validation"),
        *("--concepts_file", tmp_path / "concepts.txt", "--attribute_labels", tmp_path / "table.csv"),
        *("--output_dir", tmp_path / "out", "--num_train_epochs", 40),
    )
    assert json.loads((tmp_path / "out" / "eval_results.json").read_text())["eval_accuracy"] == 1
    assert AutoModel.from_pretrained(tmp_path / "out").config.concept_names == ["warm", "leafy", "wet"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "text,label\nNone,a\nNA,b\n1984,a\n"),
        ("rows.CSV", "\ufefftext,label\r\nNone,a\r\n\r\nNA,b\r\n1984,A \r\n"),
        ("rows.tsv", "text\tlabel\nNone\ta\nNA\tb\n1984\ta\n"),
        ("rows.csv", "Tickets;\n;\nText;Label\nNone;a\nNA;b\n1984;a\n"),
    ],
)
def test_tables_keep_their_texts_as_texts(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    train, _, labels = DataArguments(train_file=str(tmp_path / name)).load("text", "label")
    assert list(train["text"]) == ["None", "NA", "1984"]
    assert labels == ["a", "b"]


def test_a_missing_column_is_named_with_the_argument_that_chooses_it(tmp_path):
    (tmp_path / "rows.csv").write_text("body,label\nsoup,a\n")
    with pytest.raises(ValueError, match=r"no column 'text'.*'body'.*`text_column`"):
        DataArguments(train_file=str(tmp_path / "rows.csv")).load("text", "label")


def test_the_qlora_script_trains_on_chats_and_the_dpo_script_goes_on_from_it(script, tmp_path):
    tiny.backbone("llama", AutoModelForCausalLM, hidden_size=64, intermediate_size=64).save_pretrained(
        tmp_path / "chat"
    )
    tiny.chat_tokenizer().save_pretrained(tmp_path / "chat")
    tiny.chat_data(24).to_json(tmp_path / "chats.jsonl")
    output = script(
        "examples/run_qlora_chat.py",
        *("--model_name_or_path", tmp_path / "chat", "--train_file", tmp_path / "chats.jsonl"),
        *("--output_dir", tmp_path / "tuned", "--max_steps", 2, "--calibration_samples", 2),
    )
    assert [line.split(": ")[0] for line in output.splitlines()[-3:]] == ["'food'", "'sky'", "'sport'"]

    (tmp_path / "pairs.jsonl").write_text('{"prompt": "the", "chosen": " soup", "rejected": " rain"}\n' * 8)
    forked(  # a new process, in which only the script's own import can register the Auto classes
        "examples/run_dpo.py",
        *("--model_name_or_path", tmp_path / "tuned", "--train_file", tmp_path / "pairs.jsonl"),
        *("--output_dir", tmp_path / "aligned", "--learning_rate", 1e-2, "--use_cpu", "--bf16", "false"),
    )
    leads, words = [], [tiny.VOCABULARY.index(word) for word in ("soup", "rain")]
    for model in map(AutoModel.from_pretrained, (tmp_path / "tuned", tmp_path / "aligned")):
        chosen, rejected = model(**tiny.batch(model, ["the"])).logits[0, -1, words]
        leads.append(chosen - rejected)
    assert leads[1] > leads[0] + 0.1


def test_accelerate_reads_the_launch_configuration():
    config = load_config_from_file(str(ROOT / "examples/launch/several_machines.yaml"))
    assert (config.num_machines, config.num_processes, config.distributed_type) == (2, 16, "MULTI_GPU")

"""`train --task generate` and `generate`, on tiny backbones."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from .. import tiny
from .test_commands import run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    tiny.backbone("llama", AutoModelForCausalLM).save_pretrained(folder / "backbone")
    tiny.chat_tokenizer().save_pretrained(folder / "backbone")
    long_text = {"text": "soup " * 300, "label": "food"}
    tiny.topic_data(240).add_item(long_text).to_csv(folder / "rows.csv", sep=";")
    result = train(folder, folder / "rows.csv", folder / "model", "--learning-rate", 1e-2)
    (folder / "summary.txt").write_text(result.stdout)
    return folder


def train(folder, data, out, *flags, code=0):
    return run("train", data, "--task", "generate", "--backbone", folder / "backbone", "--out", out, *flags, code=code)


def test_train_prints_the_perplexity_and_a_sample_per_concept(folder):
    scores, *samples = (folder / "summary.txt").read_text().split("\n\n")
    assert 1 < float(scores.split()[1]) < len(tiny.VOCABULARY)
    assert [sample.split(" (strength")[0] for sample in samples] == sorted(tiny.CONCEPTS)


@pytest.mark.parametrize("setting", ["Sky", "sky=on", "sky = 3"])
def test_generate_writes_on_the_concept(setting, folder):
    words = run("generate", folder / "model", "", "--intervene", setting, "--temperature", 0).stdout.split()
    assert set(words) - set(tiny.FILLERS) <= set(tiny.WORDS["sky"])
    assert words[0] in tiny.WORDS["sky"]


def test_json_lines_hold_the_same_text_with_its_concepts(folder):
    command = ("generate", folder / "model", "the", "--seed", 1, "--intervene", "food")
    steps = [json.loads(line) for line in run(*command, "--json").stdout.splitlines()]
    assert "".join(step["text"] for step in steps) + "\n" == run(*command).stdout
    assert sum(steps[0]["concepts"].values()) == pytest.approx(1, abs=1e-5)


def test_generate_and_predict_refuse_what_they_cannot_do(folder):
    assert "closest names are 'sky'" in run("generate", folder / "model", "--intervene", "skye", code=1).stderr
    assert "not UTF-8" in run("generate", folder / "model", "caf\udce9", code=1).stderr
    assert "not a concept bottleneck model" in run("generate", folder / "backbone", code=1).stderr
    assert "and this is a language model" in run("predict", folder / "model", "--text", "a", code=1).stderr
    assert "--balance does not apply" in train(folder, folder / "rows.csv", folder / "x", "--balance", code=1).stderr


@pytest.mark.parametrize("form", ["messages.jsonl", "messages.csv", "pairs.csv"])
@pytest.mark.usefixtures("short_calibration")
def test_chats_train_from_any_table(form, folder, tmp_path):
    table = tiny.chat_data(12).to_pandas().assign(messages=list(tiny.chat_data(12)["messages"]))
    if form == "messages.jsonl":
        table.to_json(tmp_path / form, orient="records", lines=True)
    elif form == "messages.csv":
        table.assign(messages=table.messages.map(json.dumps)).to_csv(tmp_path / form, index=False)
    else:
        table["Prompt"], table["Completion"] = (table.messages.map(lambda m, n=n: m[n]["content"]) for n in (0, 1))
        table.drop(columns="messages").to_csv(tmp_path / form, index=False, sep="\t")
    train(folder, tmp_path / form, tmp_path / "model")
    assert AutoConfig.from_pretrained(tmp_path / "model").trained_on_chats


@pytest.mark.usefixtures("short_calibration")
def test_a_concepts_file_gives_concepts_that_do_not_exclude_each_other(folder, tmp_path):
    tiny.class_data(24).to_pandas().fillna(0).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "concepts.txt").write_text("\n".join(tiny.CONCEPTS))
    train(folder, tmp_path / "rows.csv", tmp_path / "model", "--concepts", tmp_path / "concepts.txt")
    config = AutoConfig.from_pretrained(tmp_path / "model")
    assert (config.concept_names, config.exclusive) == (tiny.CONCEPTS, False)

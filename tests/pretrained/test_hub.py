"""Pushing to a mock Hub and loading from it. Each side runs in a process of its own, as the endpoint is read once."""

import json

import pytest
import torch
from torch.testing import assert_close

from ..mock_hub import mock_hub
from ..processes import forked

REPOS = ["team/classifier", "team/writer", "team/trained", "team/images", "team/qlora", "team/qlora-classifier"]

DESCRIBE = """
import json, PIL.Image
def describe(model, tokenizer):
    if model.main_input_name == "pixel_values":
        batch = tokenizer([PIL.Image.new("RGB", (9, 9), "red")], return_tensors="pt")
        logits = model.eval()(**batch, intervene="red skin").logits
        return {"module": type(model).__module__, "logits": logits.tolist()}
    batch = tokenizer(["the ball and", "soup"], padding=True, return_tensors="pt")
    facts = {"module": type(model).__module__, "logits": model.eval()(**batch, intervene="sky").logits.tolist()}
    if model.can_generate():
        facts["tokens"] = model.generate(**batch, intervene=[{"sky": "on"}, {"food": 5}], max_new_tokens=5).tolist()
    return facts
"""

PUSH = """
import pathlib, sys
import cb_transformers as cbt
from peft import LoraConfig
from tests import tiny, tiny_vision

models = {"team/classifier": tiny.classifier(), "team/writer": tiny.language_model("gpt2")}
tiny.scrambled(models["team/writer"]).push_to_hub("team/writer")
tiny.scrambled(models["team/classifier"]).save_pretrained(sys.argv[2], push_to_hub=True, repo_id="team/classifier")
models["team/images"] = tiny.scrambled(tiny_vision.classifier("clip"))
models["team/images"].push_to_hub("team/images")
model = models["team/trained"] = tiny.language_model()
pushing = {"push_to_hub": True, "hub_model_id": "team/trained"}
args = tiny.arguments(sys.argv[1], max_steps=2, save_strategy="steps", save_steps=1, **pushing)
trainer = cbt.CBTrainer(model, args, train_dataset=tiny.topic_data(), peft_config=LoraConfig())
trainer.train()
for name in ("train.csv", ".env", "README.md", "notes.json"):
    pathlib.Path(sys.argv[1], name).write_text("secret")
trainer.save_model()
facts = {repo: describe(model, model.processing_class) for repo, model in models.items()}

from transformers import AutoModel, BitsAndBytesConfig
from huggingface_hub import upload_file
for repo, kind in (("team/qlora", "language_model"), ("team/qlora-classifier", "classifier")):
    build, make_data = tiny.KINDS[kind]
    build().save_pretrained(folder := f"{sys.argv[2]}/{kind}")
    four_bits = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModel.from_pretrained(folder, quantization_config=four_bits, device_map="cpu")
    args = tiny.arguments(f"{folder}-out", max_steps=2, hub_model_id=repo)
    trainer = cbt.CBTrainer(model, args, train_dataset=make_data(), peft_config=LoraConfig())
    trainer.train()
    trainer.push_to_hub()
    facts[repo] = describe(model, model.processing_class)

models["team/images"].push_to_hub("team/twice", max_shard_size="20KB")
upload_file(path_or_fileobj=b"Our own card.", path_in_repo="README.md", repo_id="team/twice")
models["team/writer"].push_to_hub("team/twice")

model = AutoModel.from_pretrained("team/trained")
args = tiny.arguments(f"{sys.argv[2]}/adapter", max_steps=2, hub_model_id="team/adapter", save_adapter=True)
trainer = cbt.CBTrainer(model, args, train_dataset=tiny.topic_data(), peft_config=LoraConfig())
trainer.train()
trainer.push_to_hub()
facts["team/adapter"] = describe(model, model.processing_class)
facts["loaded adapter"] = describe(AutoModel.from_pretrained("team/adapter"), model.processing_class)
from peft import AutoPeftModelForCausalLM
facts["PEFT's adapter"] = describe(AutoPeftModelForCausalLM.from_pretrained("team/adapter"), model.processing_class)

trainer.hub_model_id, trainer.args.hub_model_id = None, "team/replaced"
trainer.push_to_hub()
upload_file(path_or_fileobj=b"Our own card.", path_in_repo="README.md", repo_id="team/replaced")
trainer.args.save_adapter = False
trainer.push_to_hub(blocking=False).result()
print(json.dumps(facts))
"""

LOAD = """
import transformers
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer
facts = {}
for repo in %r:
    model = AutoModel.from_pretrained(repo, **options)
    task = getattr(transformers, model.task_auto_class)
    assert type(task.from_pretrained(repo, **options)).__name__ == type(model).__name__
    assert model.processing_class is not None
    processor = AutoImageProcessor if model.main_input_name == "pixel_values" else AutoTokenizer
    facts[repo] = describe(model, processor.from_pretrained(repo, **options))
print(json.dumps(facts))
"""
WITH_PACKAGE = "import cb_transformers\noptions = {}\n"
WITHOUT_PACKAGE = "import sys\nsys.modules['cb_transformers'] = None\noptions = {'trust_remote_code': True}\n"


def on_hub(hub, home, script, *arguments):
    output = forked(
        "-c",
        DESCRIBE + script,
        *arguments,
        HF_ENDPOINT=hub.url,
        HF_TOKEN="hf_dummy",
        HF_HOME=str(home),
        HF_HUB_DISABLE_XET="1",
    )
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    with mock_hub() as hub:
        yield hub, on_hub(hub, tmp_path_factory.mktemp("home"), PUSH, *map(tmp_path_factory.mktemp, ["run", "copy"]))


@pytest.mark.parametrize("repo", REPOS)
def test_a_push_holds_weights_config_tokenizer_and_code_and_no_pickle(pushed, repo):
    files = set(pushed[0].repos[repo])
    assert {"model.safetensors", "config.json", "bottleneck.py"} <= files
    assert ("preprocessor_config.json" if repo == "team/images" else "tokenizer.json") in files
    assert {name.rpartition(".")[2] for name in files} == {"safetensors", "json", "py", "md"}
    assert not any(name.startswith("adapter") or "/" in name for name in files)
    assert f"from_pretrained({repo!r}".encode() in pushed[0].repos[repo]["README.md"]


def test_a_push_holds_nothing_else_of_the_folder_and_no_path(pushed, tmp_path_factory):
    for content in (content for files in pushed[0].repos.values() for content in files.values()):
        assert content != b"secret"
        assert tmp_path_factory.getbasetemp().name.encode() not in content


def test_the_trainers_push_drops_an_old_adapter_and_keeps_your_card(pushed):
    files = pushed[0].repos["team/replaced"]
    assert [name for name in files if "safetensors" in name or "adapter_config" in name] == ["model.safetensors"]
    assert files["README.md"] == b"Our own card."


def test_a_second_push_drops_the_old_models_files_and_keeps_your_card(pushed):
    files = pushed[0].repos["team/twice"]
    assert [name for name in files if "safetensors" in name or "preprocessor" in name] == ["model.safetensors"]
    assert files["README.md"] == b"Our own card."


def test_a_pushed_adapter_finds_its_base_on_the_hub(pushed):
    hub, facts = pushed
    assert "model.safetensors" not in hub.repos["team/adapter"]
    base, trained, loaded = (
        torch.tensor(facts[n]["logits"]) for n in ("team/trained", "team/adapter", "loaded adapter")
    )
    assert not torch.allclose(base, trained, atol=1e-3)
    assert_close(loaded, trained)
    assert_close(torch.tensor(facts["PEFT's adapter"]["logits"]), trained)


@pytest.mark.parametrize(
    ("preamble", "module"),
    [(WITH_PACKAGE, "cb_transformers."), (WITHOUT_PACKAGE, "transformers_modules.")],
    ids=["with the package", "without it"],
)
def test_a_pushed_model_loads_and_steers(pushed, preamble, module, tmp_path):
    hub, expected = pushed
    loaded = on_hub(hub, tmp_path, preamble + LOAD % REPOS)
    for repo in REPOS:
        assert loaded[repo]["module"].startswith(module)
        assert loaded[repo].get("tokens") == expected[repo].get("tokens")
        tolerance = 5e-3 if "qlora" in repo else 1e-4
        assert_close(
            torch.tensor(loaded[repo]["logits"]), torch.tensor(expected[repo]["logits"]), atol=tolerance, rtol=1e-4
        )

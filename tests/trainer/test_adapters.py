"""PEFT: what is trained and edited under an adapter comes back, by every way of loading it."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, pipeline

import cb_transformers as cbt

from .. import tiny
from ..processes import forked

DESCRIBE = """
def describe(model):
    batch = model.processing_class(["the ball and", "soup"], padding=True, return_tensors="pt")
    rule = model.bottleneck.rule([{"sky": "on"}, {"sky": "off"}], 2, model.config.concept_names)
    logits = model.eval()(**batch, intervene=rule).logits
    switches = [each.tolist() for each in model.bottleneck.switches()]
    return {"logits": logits.tolist(), "removed": model.removed_concepts, "switches": switches}
"""
LOAD = """
import json, sys
import cb_transformers
from peft import PeftConfig, PeftModel
from transformers import AutoModel

found = {}
for name in sys.argv[1:]:
    base = AutoModel.from_pretrained(f"{name}/{PeftConfig.from_pretrained(name).base_model_name_or_path}")
    found[name] = {
        "base": describe(base),
        "PeftModel": describe(PeftModel.from_pretrained(base, name)),
        "AutoModel": describe(AutoModel.from_pretrained(name)),
        "merged": describe(AutoModel.from_pretrained(f"{name}-merged")),
    }
print(json.dumps(found))
"""
CASES = ["classifier-new", "language_model-new", "language_model-saved", "language_model-published"]


def trained(model, kind, folder, **settings):
    args = tiny.arguments(folder, max_steps=4, learning_rate=1e-2, save_adapter=True, **settings)
    trainer = cbt.CBTrainer(model, args, train_dataset=tiny.KINDS[kind][1](), peft_config=LoraConfig())
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, scope, expected = tmp_path_factory.mktemp("adapters"), {}, {}
    exec(DESCRIBE, scope)
    for case in CASES:
        kind, start = case.split("-")
        model = tiny.KINDS[kind][0](max_seq_length=16, recipe="published" if start == "published" else "default")
        if start == "saved":
            model.save_pretrained(root / "start")
            model = AutoModel.from_pretrained(root / "start")
        trainer = trained(model, kind, root / case)
        trainer.model.remove_concepts("food")
        getattr(trainer.model.bottleneck, "strength", torch.zeros(3))[2] = 5
        trainer.save_model()
        trainer.args.save_adapter = False
        trainer.save_model(str(root / f"{case}-merged"))
        expected[case] = scope["describe"](trainer.model)
    return root, expected, json.loads(forked("-c", DESCRIBE + LOAD, *CASES, cwd=root).splitlines()[-1])


@pytest.mark.parametrize("way", ["AutoModel", "PeftModel", "merged"])
@pytest.mark.parametrize("case", CASES)
def test_a_new_process_gets_the_same_logits_removals_and_strengths(saved, case, way):
    _, expected, loaded = saved
    logits = torch.tensor(expected[case]["logits"])
    assert not torch.allclose(torch.tensor(loaded[case]["base"]["logits"]), logits, atol=1e-3)
    torch.testing.assert_close(torch.tensor(loaded[case][way]["logits"]), logits, atol=1e-3, rtol=1e-4)
    assert (loaded[case][way]["removed"], loaded[case][way]["switches"]) == (["food"], expected[case]["switches"])


def test_a_base_is_written_only_if_none_is_saved_already(saved):
    assert [(saved[0] / case / "base").exists() for case in CASES] == [True, True, False, True]


def test_a_base_that_reads_another_length_is_not_reused(saved, tmp_path):
    trained(AutoModel.from_pretrained(saved[0] / "start"), "language_model", tmp_path, max_length=8).save_model()
    assert AutoModel.from_pretrained(tmp_path).config.max_seq_length == 8


def test_an_adapter_moves_with_its_base_and_refuses_other_weights(saved, tmp_path):
    name = "language_model-saved"
    shutil.copytree(saved[0] / name, tmp_path / name)
    with pytest.raises(FileNotFoundError, match="Move the two together"):
        AutoModel.from_pretrained(tmp_path / name)
    base = AutoModel.from_pretrained(shutil.copytree(saved[0] / "start", tmp_path / "start"))
    base.remove_concepts("sky")  # the adapter has a bottleneck of its own
    base.save_pretrained(tmp_path / "start")
    for model in (
        cbt.CBLLMForCausalLM.from_pretrained(tmp_path / name),
        pipeline("text-generation", str(tmp_path / name)).model,
    ):
        assert (model.removed_concepts, model.config.concepts_supervised) == (["food"], True)
    base.get_input_embeddings().weight.data[4, 0] += 1
    base.save_pretrained(tmp_path / "start")
    with pytest.raises(ValueError, match="other weights"):
        AutoModel.from_pretrained(tmp_path / name)


@pytest.mark.parametrize("change", ["vocabulary", "weight", "folder"])
def test_a_base_that_changed_after_it_was_loaded_is_written_anew(change, saved, tmp_path):
    model = AutoModel.from_pretrained(start := shutil.copytree(saved[0] / "start", tmp_path / "start"))
    if change == "vocabulary":
        model.processing_class.add_tokens(["zorp"])
        model.resize_token_embeddings(len(model.processing_class), mean_resizing=False)
    elif change == "weight":
        model.get_input_embeddings().weight.data[4] += 1
    else:
        tiny.language_model("qwen3", max_seq_length=16).save_pretrained(start)
    trained(model, "language_model", tmp_path / "out").save_model()
    loaded = AutoModel.from_pretrained(tmp_path / "out")
    batch = tiny.batch(loaded, ["a zorp"])
    torch.testing.assert_close(loaded(**batch).logits, model.eval()(**batch).logits)


def test_an_edit_of_a_loaded_adapter_is_saved(saved, tmp_path):
    model = AutoModel.from_pretrained(saved[0] / "classifier-new")
    model.restore_concepts()
    model.remove_concepts("sky")
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert loaded.removed_concepts == ["sky"]
    assert cbt.explain(loaded, ["soup"]) == cbt.explain(model, ["soup"])


def test_a_merged_model_saved_over_an_adapter_does_not_get_it_twice(tmp_path):
    trainer = trained(tiny.classifier(), "classifier", tmp_path)
    trainer.save_model()
    trainer.args.save_adapter = False
    trainer.save_model()
    assert not list(tmp_path.glob("adapter*"))
    batch = tiny.batch(trainer.model)
    torch.testing.assert_close(
        AutoModel.from_pretrained(tmp_path)(**batch).logits, trainer.model.eval()(**batch).logits
    )


def test_an_adapter_that_is_pickled_or_lacks_a_tensor_is_refused(tmp_path):
    trained(tiny.classifier(), "classifier", tmp_path).save_model()
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "head.weight" not in name}, file)
    with pytest.raises(ValueError, match=r"lacks 1 .*head\.weight"):
        AutoModel.from_pretrained(tmp_path)
    file.unlink()
    torch.save(tensors, tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="a pickle is never read"):
        AutoModel.from_pretrained(tmp_path)


def test_a_published_head_left_out_of_the_adapter_is_refused(tmp_path):
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["cb_bottleneck"])
    with pytest.raises(ValueError, match="'cb_bottleneck', 'lm_head'"):
        cbt.CBTrainer(get_peft_model(tiny.language_model(recipe="published"), lora), tiny.arguments(tmp_path))

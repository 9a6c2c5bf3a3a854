"""What only a GPU can show."""

import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModel, CompileConfig, TrainerCallback

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

KINDS = tiny.KINDS | {"viral": (vision.classifier, vision.image_data)}
PACKAGE = str(Path(cbt.__file__).parent)


def inputs(model):
    return (tiny if model.main_input_name == "input_ids" else vision).batch(model).to(model.device)


@contextmanager
def waits():
    """The lines of the package at which the host has waited for the device, filled in on leaving."""
    lines = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield lines
    finally:
        torch.cuda.set_sync_debug_mode("default")
    lines += [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message) and PACKAGE in w.filename]


@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_gives_the_cpus_outputs(kind):
    model = tiny.scrambled(KINDS[kind][0]())
    intervene = [{model.config.concept_names[0]: "on"}, None, {model.config.concept_names[1]: 2}]
    expected = model(**inputs(model), intervene=intervene)
    found = model.cuda()(**inputs(model), intervene=intervene)
    for name in ("logits", "concepts"):
        assert_close(found[name].cpu(), expected[name], atol=5e-3, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_trains_in_mixed_precision_and_is_then_explained_and_audited(kind, precision, encoder, tmp_path):
    build, data = KINDS[kind]
    settings = {precision: True, "use_cpu": False, "max_steps": 60, "learning_rate": None if kind == "viral" else 3e-3}
    settings["calibration_samples"] = 4 * (kind == "language_model")
    trainer = cbt.CBTrainer(build(), tiny.arguments(tmp_path, **settings), None, data(), data(seed=1))
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    trainer.save_model()

    model = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map="cuda")
    assert model.bottleneck.kept.dtype == torch.float32
    example = data()[0]["image" if kind == "viral" else "text"]
    assert cbt.explain(model, example, intervene=model.config.concept_names[0]).to_dict()
    scorer = vision.save_encoder(tmp_path / "judge") if kind == "viral" else encoder
    assert cbt.audit(model, data(seed=2), train_data=data(), scorer=scorer, samples=4).figures


def test_a_decoding_step_never_waits_for_the_device():
    model = tiny.scrambled(tiny.language_model()).cuda()
    found = []
    for tokens in (2, 12):
        with waits() as lines:
            model.generate(**inputs(model), intervene="food", min_new_tokens=tokens, max_new_tokens=tokens)
        found.append(lines)
    assert found[0] == found[1] != []  # checking the intervention waits, once for the whole call


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_never_waits_for_the_device(kind, tmp_path):
    build, data = KINDS[kind]

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 1:
                self.watching = waits()
                self.lines = self.watching.__enter__()
            elif state.global_step == 3:
                self.watching.__exit__(None, None, None)
                control.should_training_stop = True

    settings = {"max_steps": 1000, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": True}
    args, watch = tiny.arguments(tmp_path, use_cpu=False, **settings), Watch()
    lora = None if kind == "viral" else LoraConfig(r=2)
    cbt.CBTrainer(build(), args, train_dataset=data(), peft_config=lora, callbacks=[watch]).train()
    assert watch.lines == []


def test_generate_compiles_with_inductor_once_for_all_interventions():
    model = tiny.scrambled(tiny.language_model()).cuda()
    settings = {**inputs(model), "max_new_tokens": 5, "suppress_tokens": [0, 1, 2]}
    expected = {name: model.generate(**settings, intervene=name).tolist() for name in tiny.CONCEPTS}
    # On a GPU the static cache makes `generate` compile its decoding step.
    settings |= {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    model.generate(**settings, intervene={"food": 0})
    with torch.compiler.set_stance("fail_on_recompile"):
        assert {name: model.generate(**settings, intervene=name).tolist() for name in tiny.CONCEPTS} == expected

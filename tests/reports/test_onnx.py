"""ONNX and `torch.compile`."""

import json
import resource
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision
from ..cli.test_commands import run

CLASSIFIERS = {
    "bert": (tiny.classifier, tiny.batch),
    "clip": (lambda: vision.classifier("clip"), vision.batch),
    "llama": pytest.param(lambda: tiny.classifier("llama", recipe="published"), tiny.batch, marks=pytest.mark.slow),
    "siglip": pytest.param(vision.classifier, vision.batch, marks=pytest.mark.slow),
}


@pytest.mark.parametrize(("build", "batch"), CLASSIFIERS.values(), ids=CLASSIFIERS)
def test_onnx_runtime_gives_the_models_logits_and_concepts(build, batch, tmp_path):
    model = tiny.scrambled(build())
    model.remove_concepts(model.config.concept_names[1])
    model.save_pretrained(tmp_path / "model")
    run("export", tmp_path / "model", "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["concept_names"]) == model.config.concept_names
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()

    intervene = torch.full((3, model.config.num_concepts), torch.nan)
    intervene[0, 0], intervene[2, 2] = 3, 0
    for rows in (slice(3), slice(1)):
        inputs = {name: values[rows] for name, values in batch(model).items()} | {"intervene": intervene[rows]}
        feed, expected = {name: values.numpy().copy() for name, values in inputs.items()}, model(**inputs)
        feed["intervene"][0, 1] = 5  # the removed one
        for found, name in zip(session.run(["logits", "concepts"], feed), ["logits", "concepts"], strict=True):
            np.testing.assert_allclose(found, expected[name].detach(), atol=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {},
        pytest.param({"problem_type": "multi_label_classification"}, marks=pytest.mark.slow),
        pytest.param({"format_version": 1, "max_windows": 9}, marks=pytest.mark.slow),
    ],
)
def test_the_graph_reads_in_windows_and_says_what_is_named(config, tmp_path):
    model = tiny.classifier(max_seq_length=6, window_frame=[0, 0], **config)
    model = (tiny.selective if model.config.reads_tokens else tiny.scrambled)(model)
    cbt.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    names, texts = [each.name for each in session.get_outputs()], list(tiny.topic_data(24)["text"])
    assert names == ["logits", "concepts", *["named", "evidence_tokens"] * model.config.reads_tokens]
    for rows in (["soup"], ["the ball and the goal is"], [" ".join(texts[:5]), *tiny.TEXTS], texts):
        batch = tiny.batch(model, rows)
        feed = {name: values.numpy() for name, values in batch.items()}
        found = session.run(names, feed | {"intervene": np.full((len(rows), 3), np.nan, np.float32)})
        for name, values in zip(names, found, strict=True):
            np.testing.assert_allclose(values, model(**batch)[name].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (tiny.language_model, "two classifiers"),
        (lambda: vision.classifier("siglip2"), "any shape"),
    ],
)
def test_what_cannot_be_exported_is_refused(build, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        cbt.export_onnx(build(), tmp_path / "model.onnx")


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_the_old_page(tmp_path):
    explanation = cbt.explain(vision.classifier(), vision.image("sea"))
    (page := tmp_path / "page.html").write_text("old")
    with pytest.raises(OSError, match=r"Cannot write .*page\.html"), full_disk():
        explanation.save_html(page)
    assert (list(tmp_path.iterdir()), page.read_text()) == ([page], "old")


def test_a_full_disk_leaves_the_old_graph_and_a_large_one_comes_with_its_weights(tmp_path, monkeypatch):
    model, save = vision.classifier("clip"), torch.onnx.ONNXProgram.save
    (graph := tmp_path / "model.onnx").write_text("old")

    def on_a_full_disk(program, path):
        monkeypatch.setattr(torch.onnx, "export", lambda *args, **kwargs: program)  # tracing again takes seconds
        with full_disk():
            save(program, path)

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", on_a_full_disk)
    with pytest.raises(OSError, match=r"Cannot write .*model\.onnx"):
        cbt.export_onnx(model, graph)
    assert (list(tmp_path.iterdir()), graph.read_text()) == ([graph], "old")

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", lambda *args: save(*args, external_data=True))
    cbt.export_onnx(model, graph)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    batch = vision.batch(model)
    feed = {"pixel_values": batch["pixel_values"].numpy(), "intervene": np.full((3, 6), np.nan, np.float32)}
    [logits] = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(["logits"], feed)
    np.testing.assert_allclose(logits, model.eval()(**batch).logits.detach(), atol=1e-4)


@pytest.fixture
def graphs():
    """The graphs that `graphs.backend` was given."""

    class Graphs(list):
        def backend(self, graph, inputs, **settings):
            self.append(graph)
            return graph

    torch.compiler.reset()
    return Graphs()


def interventions(model):
    first, second = model.config.concept_names[:2]
    return [{first: "on"}, {second: -9}, [{first: "off"}, None, {second: 9}], {}]


@pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model, vision.classifier])
@torch.no_grad()
def test_forward_compiles_into_one_graph_for_all_interventions(build, graphs):
    model = tiny.scrambled(build())
    batch = dict((vision if build is vision.classifier else tiny).batch(model))
    compiled = torch.compile(model, fullgraph=True, backend=graphs.backend)
    for intervene in interventions(model):
        logits = compiled(**batch, intervene=model.encode_intervention(intervene, 3)).logits
        assert_close(logits, model(**batch, intervene=intervene).logits)
    assert len(graphs) == 1
    assert_close(
        compiled(**batch, intervene=interventions(model)[0]).logits,
        model(**batch, intervene=interventions(model)[0]).logits,
    )


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model, vision.classifier])
@torch.no_grad()
def test_the_default_compiler_keeps_the_logits(build):
    torch.compiler.reset()
    model = tiny.scrambled(build())
    batch = dict((vision if build is vision.classifier else tiny).batch(model))
    compiled = torch.compile(model, fullgraph=True)
    for intervene in interventions(model):
        logits = compiled(**batch, intervene=model.encode_intervention(intervene, 3)).logits
        assert_close(logits, model(**batch, intervene=intervene).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generate_with_the_static_cache_compiles_once_for_all_interventions(family, graphs):
    model = tiny.scrambled(tiny.language_model(family))
    settings = {**tiny.batch(model), "max_new_tokens": 5, "suppress_tokens": [0, 1, 2]}
    expected = [model.generate(**settings, intervene=each).tolist() for each in interventions(model)]
    assert len(set(map(str, expected))) > 1
    model.forward = torch.compile(model.forward, fullgraph=True, backend=graphs.backend)
    counts = []
    for intervene, tokens in zip(interventions(model), expected, strict=True):
        assert model.generate(**settings, intervene=intervene, cache_implementation="static").tolist() == tokens
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0

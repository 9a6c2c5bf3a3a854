"""Installs and whole runs."""

import json
import re
import sys

import pytest
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torch.testing import assert_close

from . import tiny
from .processes import ROOT, python, run

pytestmark = pytest.mark.slow

TRAIN = """
import os, sys
import cb_transformers as cbt
from tests import tiny

for kind, (build, make_data) in tiny.KINDS.items():
    args = tiny.arguments(
        f"{sys.argv[1]}/{kind}", per_device_train_batch_size=16 // int(os.environ["WORLD_SIZE"]), ddp_backend="gloo",
        num_train_epochs=1, optim="sgd", max_grad_norm=0, learning_rate=0.05, final_head_fit=False,
    )
    trainer = cbt.CBTrainer(build(), args, train_dataset=make_data(64))
    trainer.train()
    trainer.save_model()
"""


def test_two_processes_train_the_model_that_one_does(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    for processes in (1, 2):
        launch = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", processes)
        python(*launch, tmp_path / "train.py", tmp_path / str(processes), PYTHONPATH=str(ROOT))
    for kind in tiny.KINDS:
        one, two = (load_file(tmp_path / processes / kind / "model.safetensors") for processes in "12")
        assert_close(two, one, atol=1e-4, rtol=1e-3)


def test_make_demo_sets_up_a_fresh_checkout_without_extras_and_runs(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path)
    output = run("make", "--silent", "demo", f"PYTHON={sys.executable}", cwd=tmp_path)

    assert re.findall(r"Decision: (\w+)", output) == ["negative", "positive"]
    assert re.findall(r"^  (\w+) +Yesterday we", output, re.MULTILINE) == ["Sports", "Cooking", "Weather", "Space"]
    installed = run(tmp_path / ".venv/bin/pip", "list", "--format=freeze")
    assert not re.search("^(bitsandbytes|trl|evaluate|scikit-learn)==", installed, re.MULTILINE)


def test_the_default_models_learn_a_folder_of_drawings(tmp_path):
    for split, offsets in (("train", range(10, 70, 10)), ("test", [35])):
        for label, shape, colour in (("first", "ellipse", "red"), ("second", "rectangle", "blue")):
            (tmp_path / "drawings" / split / label).mkdir(parents=True)
            for offset in offsets:
                drawing = Image.new("RGB", (224, 224), "white")
                getattr(ImageDraw.Draw(drawing), shape)([offset, offset, offset + 130, offset + 130], fill=colour)
                drawing.save(tmp_path / "drawings" / split / label / f"{offset}.png")
    python("-m", "cb_transformers", "train", tmp_path / "drawings", "--out", tmp_path / "model")
    lines = python("-m", "cb_transformers", "predict", tmp_path / "model", tmp_path / "drawings" / "test", "--json")
    first, second = map(json.loads, lines.splitlines())
    assert (first["label"], second["label"]) == ("first", "second")
    assert any("red" in each["name"] for each in first["concepts"])
    assert any("blue" in each["name"] for each in second["concepts"])

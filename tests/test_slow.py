"""Installs and whole runs."""

import json
import re
import shutil
import sys

import pytest
from PIL import Image, ImageDraw

from .processes import ROOT, python, run

pytestmark = pytest.mark.slow


def check_demo(output):
    assert re.findall(r"^(\w+) \(\d", output, re.MULTILINE)[:2] == ["negative", "positive"]
    assert ("[but our waiter was rude and shouted at us.]" in output, output.count("no reasons")) == (True, 1)
    assert re.findall(r"^  (\w+) +Yesterday we", output, re.MULTILINE) == ["Sports", "Cooking", "Weather", "Space"]


def test_the_demo_runs_outside_the_checkout_from_a_wheel_and_from_a_git_url(tmp_path):
    checkout, elsewhere = tmp_path / "checkout", tmp_path / "elsewhere"
    run("git", "clone", "--quiet", ROOT, checkout)
    run("make", "--silent", ".venv/.package", f"PYTHON={sys.executable}", cwd=checkout)
    pip = checkout / ".venv/bin/pip"
    assert not re.search("^(bitsandbytes|evaluate|gradio|onnx)==", run(pip, "freeze"), re.MULTILINE)
    run(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", elsewhere, checkout)
    shutil.rmtree(checkout / "src")

    for source in (next(elsewhere.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(pip, "install", "--quiet", "--no-deps", "--force-reinstall", source, cwd=elsewhere)
        command, out = checkout / ".venv/bin/cb-transformers", elsewhere / "demo"
        check_demo(run(command, "demo", "--out", out, cwd=elsewhere))
        run(command, "predict", out / "classifier", "--text", "Cold soup.", "--html", out / "page.html", cwd=elsewhere)
        assert "negative" in (out / "page.html").read_text()
        shutil.rmtree(out)


def test_the_default_models_learn_a_folder_of_drawings(tmp_path):
    for split, offsets in (("train", range(10, 70, 10)), ("test", [35])):
        for label, shape, color in (("first", "ellipse", "red"), ("second", "rectangle", "blue")):
            (tmp_path / "drawings" / split / label).mkdir(parents=True)
            for offset in offsets:
                drawing = Image.new("RGB", (224, 224), "white")
                getattr(ImageDraw.Draw(drawing), shape)([offset, offset, offset + 130, offset + 130], fill=color)
                drawing.save(tmp_path / "drawings" / split / label / f"{offset}.png")
    python("-m", "cb_transformers", "train", tmp_path / "drawings", "--out", tmp_path / "model")
    lines = python("-m", "cb_transformers", "predict", tmp_path / "model", tmp_path / "drawings" / "test", "--json")
    first, second = map(json.loads, lines.splitlines())
    assert (first["label"], second["label"]) == ("first", "second")
    assert any("red" in each["name"] for each in first["concepts"])
    assert any("blue" in each["name"] for each in second["concepts"])

"""Installs and whole runs."""

import json
import re
import sys

import pytest
from PIL import Image, ImageDraw

from .processes import ROOT, python, run

pytestmark = pytest.mark.slow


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

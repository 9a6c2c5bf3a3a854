"""Every release's checkpoints still give their outputs, and its programs still run."""

import json
import math
import shutil

import pytest
from datasets import Dataset
from numpy.testing import assert_array_equal
from transformers import AutoModel

import cb_transformers as cbt
from cb_transformers.data.concept_labels import label_sources, read_concept_labels

from .processes import ROOT, forked
from .released import FOLDER, interface, outputs

RELEASES = sorted(path.parent for path in FOLDER.glob("*/interface.json"))
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
CHECKPOINTS = sorted(path.parent for path in FOLDER.glob("*/*/*.safetensors"))
VARIANTS = FOLDER / "0.1.0-variants"
# Each has its upgrade step in the changelog.
WITHDRAWN = {"--api-key"}


def breaks(promised, present):
    """The parameters for which a call that worked would now fail or mean something else."""
    old, new = promised.split(), present.split()
    by_name = {each.strip("*="): (place, each) for place, each in enumerate(new)}
    for place, each in enumerate(old):
        now_at, now = by_name.pop(each.strip("*="), (None, ""))
        has_moved = not each.startswith("*") and (now_at != place or now.startswith("*"))
        if not now or has_moved or (each.endswith("=") and not now.endswith("=")):
            yield each
    yield from (each for _, each in by_name.values() if not each.endswith("="))


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        ("a b= d= c= *e=", []),
        ("b= a *c=", ["a", "b="]),
        ("a b *c=", ["b="]),
        ("a b=", ["*c="]),
        ("a b= *c= *d", ["*d"]),
    ],
)
def test_a_break_is_told_from_an_addition(present, broken):
    assert list(breaks("a b= *c=", present)) == broken


@releases
def test_public_names_parameters_and_flags_are_kept(release):
    promised, present = json.loads((release / "interface.json").read_text()), interface()
    assert promised.keys() <= present.keys()
    broken = {each.strip("*=") for name in promised for each in breaks(promised[name], present[name])}
    assert broken <= WITHDRAWN
    assert all(f"`{name}`" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8") for name in broken)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_checkpoint_gives_the_outputs_that_it_gave(checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)  # where the adapter's base is
    expected = json.loads((checkpoint.parent / "outputs.json").read_text())[checkpoint.name]
    model, info = AutoModel.from_pretrained(checkpoint, output_loading_info=True)
    assert not info["unexpected_keys"]
    assert expected["plain"] != expected["steered"]
    if thresholds := expected.pop("thresholds", None):
        assert model.bottleneck.thresholds.tolist() == pytest.approx(thresholds, abs=1e-4)
    logits = {name: pytest.approx(expected[name], abs=1e-3, rel=1e-4) for name in ("plain", "steered")}
    assert outputs(model) == expected | logits


def test_a_folder_runs_its_own_code_without_the_package(tmp_path):
    script = (
        "import sys; sys.modules['cb_transformers'] = None\n"
        "from transformers import AutoModel\n"
        "model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)\n"
        "batch = model.processing_class(['the ball and rain', 'soup'], padding=True, return_tensors='pt')\n"
        "print(model(**batch).logits.flatten().tolist())"
    )
    logits = json.loads(forked("-c", script, VARIANTS / "classifier-with-code", HF_MODULES_CACHE=str(tmp_path)))
    expected = json.loads((VARIANTS / "outputs.json").read_text())["classifier-with-code"]["plain"]
    assert logits == pytest.approx(expected, abs=1e-3)


def test_a_folder_saved_again_keeps_its_outputs_and_its_cards_figures(tmp_path):
    folder = shutil.copytree(VARIANTS / "classifier-with-code", tmp_path / "model")
    (model := AutoModel.from_pretrained(folder)).save_pretrained(folder)
    assert outputs(AutoModel.from_pretrained(folder)) == outputs(model)
    assert "From 24 validation rows." in (folder / "README.md").read_text()


def test_scored_rows_keep_their_names_and_their_scorer(tmp_path):
    data = Dataset.from_parquet(str(VARIANTS / "scored.parquet"), cache_dir=tmp_path)
    assert_array_equal(read_concept_labels(data, ["b", "a"]), [[math.nan, 0.25], [0, 1]])
    assert label_sources(data) == ["the entailment model m"]


@releases
def test_a_concepts_file_opens_whole(release):
    expected = [cbt.Concept("no", "It says no.", ("a",)), cbt.Concept("1984", None, ("a", "b"))]
    assert list(cbt.ConceptSet.load(release / "concepts.yaml")) == expected

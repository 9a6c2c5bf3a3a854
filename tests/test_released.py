"""Every release's checkpoints still give their outputs, and its programs still run."""

import json

import pytest
from transformers import AutoModel

import cb_transformers as cbt

from .released import FOLDER, interface, outputs

RELEASES = sorted(path.parent for path in FOLDER.glob("*/outputs.json"))
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
CHECKPOINTS = [path for release in RELEASES for path in sorted(release.iterdir()) if path.is_dir()]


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
    assert {name: found for name in promised if (found := list(breaks(promised[name], present[name])))} == {}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_checkpoint_gives_the_outputs_that_it_gave(checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)  # where the adapter's base is
    expected = json.loads((checkpoint.parent / "outputs.json").read_text())[checkpoint.name]
    model, info = AutoModel.from_pretrained(checkpoint, output_loading_info=True)
    assert not info["unexpected_keys"]
    assert expected["plain"] != expected["steered"]
    logits = {name: pytest.approx(expected[name], abs=1e-3, rel=1e-4) for name in ("plain", "steered")}
    assert outputs(model) == expected | logits


@releases
def test_a_concepts_file_opens_whole(release):
    expected = [cbt.Concept("no", "It says no.", ("a",)), cbt.Concept("1984", None, ("a", "b"))]
    assert list(cbt.ConceptSet.load(release / "concepts.yaml")) == expected

import ast
import doctest
import sys
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import cb_transformers as cbt
from cb_transformers import concepts
from cb_transformers.cli import app

from .processes import forked


def test_every_public_name_resolves():
    assert [getattr(cbt, name).__name__ for name in cbt.__all__] == cbt.__all__
    assert not hasattr(cbt, "CBTrainor")


def test_importing_leaves_the_training_libraries_unloaded():
    loaded = forked("-c", "import sys, cb_transformers; print(*sys.modules)").split()
    assert "cb_transformers.pretrained" in loaded
    assert not {"datasets", "peft", "trl", "evaluate", "transformers.trainer"} & set(loaded)


@pytest.mark.parametrize(
    "path", sorted(Path(cbt.modeling.__file__).parent.glob("[a-z]*.py")), ids=lambda path: path.name
)
def test_the_code_saved_with_a_model_imports_only_its_siblings_and_what_transformers_needs(path):
    allowed = {"torch", "transformers", "huggingface_hub", "safetensors", *sys.stdlib_module_names}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.level == 1
            assert path.with_name(f"{node.module}.py").exists()
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed


def test_the_docstrings_example_is_true():
    result = doctest.testmod(concepts)
    assert (result.failed, result.attempted) == (0, 3)


def test_the_demos_data_is_balanced_and_has_no_repeats():
    for name, classes in (("reviews", 2), ("topics", 4)):
        data = cbt.load_demo_data(name)
        assert len(set(data["text"])) == 120
        assert list(Counter(data["label"]).values()) == [120 // classes] * classes
    with pytest.raises(ValueError, match="'reviews' and 'topics'"):
        cbt.load_demo_data("news")


def test_the_demo_does_not_write_into_a_folder_in_use(tmp_path):
    (tmp_path / "mine").touch()
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path)], env={"COLUMNS": "300"})
    assert result.exit_code == 2
    assert "is not empty" in result.output

"""The code that is saved with a model: little of it, on public names, and enough to load and save without us."""

import ast
import json

import pytest
from torch.testing import assert_close
from transformers import AutoModel

from .. import tiny, tiny_vision
from ..processes import forked

# The hooks that transformers' guides tell a custom model or pipeline to define.
DOCUMENTED = {"_init_weights", "_tied_weights_keys", "_sanitize_parameters", "_forward"}
DOCUMENTED |= {"_asdict", "_replace"}  # of a named tuple
MODELS = {"cbllm_classifier": tiny.classifier, "cbllm_causal_lm": tiny.language_model, "viral": tiny_vision.classifier}


@pytest.mark.parametrize("name", MODELS)
def test_a_save_holds_only_its_models_code_and_no_private_name(name, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    files = list(tmp_path.glob("*.py"))
    assert len(files) <= 7
    assert [other for other in MODELS if (tmp_path / f"modeling_{other}.py").exists()] == [name]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes} | {node.name for node in nodes if isinstance(node, ast.alias)}
    assert {each for each in used - own - DOCUMENTED if each.startswith("_") and not each.startswith("__")} == set()


def test_without_the_package_a_model_is_edited_and_saved_again(tmp_path):
    (model := tiny.scrambled(tiny.classifier())).save_pretrained(tmp_path / "first")
    script = (
        "import sys; sys.modules['cb_transformers'] = None\n"
        "from transformers import AutoModel\n"
        "model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)\n"
        "model.remove_concepts('sky')\n"
        "model.save_pretrained(sys.argv[2])\n"
        "print(AutoModel.from_pretrained(sys.argv[2], trust_remote_code=True).removed_concepts)"
    )
    printed = forked("-c", script, tmp_path / "first", tmp_path / "second", HF_MODULES_CACHE=str(tmp_path / "code"))
    assert json.loads(printed.replace("'", '"')) == ["sky"]
    model.remove_concepts("sky")
    again = AutoModel.from_pretrained(tmp_path / "second")
    assert_close(again(**tiny.batch(again)).logits, model(**tiny.batch(model)).logits)

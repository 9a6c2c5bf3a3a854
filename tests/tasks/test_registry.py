"""All that differs among the models sits in their tasks, so another can be added from outside."""

import json
import re
from pathlib import Path

import pytest

import cb_transformers as cbt
from cb_transformers import tasks

from .. import tiny
from ..cli.test_commands import run
from .toy_task import LettersModel, LettersTask


def test_a_fourth_task_trains_explains_audits_and_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", list(tasks.TASKS))
    cbt.register_task(LettersTask)
    model = cbt.train(tiny.class_data(150), tmp_path, task="letters", concepts=tiny.CONCEPTS)
    assert type(model) is LettersModel

    explanation = cbt.explain(model, "soup spoon and oven")
    assert (explanation.label, explanation.concepts[0].name) == ("indoors", "food")
    assert cbt.explain(model, "soup spoon and oven", intervene={"food": 0, "sky": 1}).label == "outdoors"
    assert cbt.audit(model, tiny.class_data(60, seed=1), scorer=None)["accuracy"].value > 0.8

    (tmp_path / "new.txt").write_text("soup spoon and oven\nrain wind storm")
    lines = run("predict", tmp_path, tmp_path / "new.txt", "--json").stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["indoors", "outdoors"]
    with pytest.raises(TypeError, match="this is a counter of letters"):
        cbt.stream(model)


def test_nothing_outside_the_tasks_asks_which_kind_a_model_is():
    asking = re.compile(
        r"(isinstance|issubclass)\(.*(CBLLM|VIRAL)|main_input_name|can_generate|task_auto_class|model_type (==|!=|in)"
    )
    package = Path(cbt.__file__).parent
    sources = [path for path in package.rglob("*.py") if path.parent.name not in ("tasks", "modeling", "pretrained")]
    found = {path.name for path in sources if asking.search(path.read_text(encoding="utf-8"))}
    assert found <= {"deberta.py"}  # which asks about a scorer
    assert len(sources) > 50

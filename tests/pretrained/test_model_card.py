import re

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModel

import cb_transformers as cbt

from .. import tiny
from .. import tiny_vision as vision

NASTY = "<b>x</b> | [link](a) ![image](b) `c` *d* __e__ $f$ &amp;\n``` {g}"


def card(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model, tiny.chat_model, vision.classifier])
def test_the_snippet_runs_and_a_name_stays_text(build, tmp_path, monkeypatch, capsys):
    model = build()
    model.config.concept_names[1] = NASTY
    if build is tiny.chat_model:
        model.config.trained_on_chats = True
    model.remove_concepts(model.config.concept_names[0])
    model.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)\n```", card(tmp_path), re.DOTALL)[1], {})
    assert capsys.readouterr().out

    loaded = ModelCard(card(tmp_path))
    assert "concept-bottleneck" in loaded.data.tags
    html = MarkdownIt().enable("table").render(loaded.text)
    escaped = NASTY.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\n", "\\n")
    assert f"<td>{escaped}</td>" in html
    assert f"{model.config.concept_names[0]} (removed)" in html


@pytest.mark.parametrize(("kind", "figure"), [("classifier", "| accuracy |"), ("language_model", "| perplexity |")])
def test_figures_hold_while_the_weights_do_and_no_text_is_shown_unasked(kind, figure, tmp_path):
    build, make_data = tiny.KINDS[kind]
    trainer = cbt.CBTrainer(build(), tiny.arguments(tmp_path, max_steps=2), None, make_data(), make_data(12))
    trainer.train()
    trainer.save_model()
    assert figure in card(tmp_path)
    assert "labels that came with the training data" in card(tmp_path)
    assert not any(text in card(tmp_path) + (tmp_path / "config.json").read_text() for text in make_data()["text"])

    model = AutoModel.from_pretrained(tmp_path)
    model.remove_concepts("sky")
    model.save_pretrained(tmp_path)
    assert figure not in card(tmp_path)
    model.restore_concepts()
    model.save_pretrained(tmp_path, card_examples=["ball and goal"])
    assert figure in card(tmp_path)
    assert "- “ball and goal”" in card(tmp_path)


@pytest.mark.parametrize("build", [tiny.classifier, vision.classifier])
def test_the_snippet_of_a_multi_label_model_goes_by_its_thresholds(build, tmp_path, monkeypatch, capsys):
    model = build(problem_type="multi_label_classification")
    model.bottleneck.thresholds.fill_(0.01)[0] = 0.99
    model.bottleneck.head.bias.data[0] = 2  # the likeliest class, but under its threshold
    model.save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)\n```", card(tmp_path), re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith(str(model.config.class_names[1:]))


def test_a_card_that_was_edited_is_kept(tmp_path, warnings_logged):
    tiny.classifier().save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text(edited := card(tmp_path).replace("## Limits", "## Our limits"))
    tiny.language_model().save_pretrained(tmp_path)
    assert card(tmp_path) == edited
    assert "is your own" in warnings_logged.text

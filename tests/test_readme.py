"""The README's code, as it stands there: both models from end to end on real backbones."""

import re

import pytest
from transformers import AutoModel, AutoTokenizer, set_seed

import cb_transformers as cbt

from .processes import ROOT, python

README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readme")


@pytest.fixture(scope="module")
def printed(folder):
    return python("-c", "\n".join(blocks("python")), cwd=folder)


def test_the_classifier_prints_what_the_readme_shows(printed):
    assert printed.endswith(blocks("text")[1])


def test_the_language_model_writes_on_the_topic_that_is_on(printed, folder):
    # The words may differ from the README's on another processor, so an independent model judges a few samples.
    topics = re.findall(r"^(\w+): Yesterday we saw", printed, re.MULTILINE)
    assert topics == re.findall(r"^(\w+): ", blocks("text")[0], re.MULTILINE)

    model, tokenizer = AutoModel.from_pretrained(folder / "writer"), AutoTokenizer.from_pretrained(folder / "writer")
    prompts, judge = tokenizer(["Yesterday we saw"] * 12, return_tensors="pt"), cbt.CosineScorer()
    set_seed(0)
    for index, topic in enumerate(topics):
        tokens = model.generate(**prompts, intervene=topic, do_sample=True, max_new_tokens=16)
        judged = judge.cosines(tokenizer.batch_decode(tokens, skip_special_tokens=True), topics).argmax(1)
        assert (judged == index).mean() > 0.5, topic

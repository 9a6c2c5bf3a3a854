"""The README and the manual: their snippets run, their commands exist, and their output is real."""

import io
import re
import shlex
import shutil
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast, set_seed
from typer.main import get_command

import cb_transformers as cbt
from cb_transformers import tasks
from cb_transformers.cli import app
from cb_transformers.fitting.calibration import calibrate

from . import tiny, tiny_vision
from .processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = ["README.md", "docs/text-classifier.md", "docs/language-model.md", "docs/image-classifier.md"]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CONCEPTS = {
    "negative": ["The food was bad.", "The staff were rude.", "The wait was long."],
    "positive": ["The food was delicious.", "The staff were friendly.", "The service was fast."],
}
HUB_NAMES = {
    "encoder": [
        "sentence-transformers/all-MiniLM-L6-v2",
        "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33",
        "MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
        "cross-encoder/nli-deberta-v3-xsmall",
        "facebook/bart-large-mnli",
        "FacebookAI/roberta-base",
    ],
    "decoder": [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    ],
    "siglip": ["google/siglip-base-patch16-224"],
    "captioner": ["HuggingFaceTB/SmolVLM-256M-Instruct"],
}


class Snippet(NamedTuple):
    code: str
    runs: bool
    output: str | None


def blocks(page):
    return BLOCK.finditer(page.read_text(encoding="utf-8"))


def snippets(page):
    """A block of text right after a snippet is its output. Blank lines keep a traceback's line numbers right."""
    found = list(blocks(page))
    for block, after in zip(found, [*found[1:], None], strict=False):
        if block[2] == "python":
            is_output = after and after[2] == "text" and not block.string[block.end() : after.start()].strip()
            code = "\n" * block.string.count("\n", 0, block.start(3)) + block[3]
            yield Snippet(code, not block[1], after[3] if is_output else None)


def run_snippets(page, chosen):
    """Run them in one namespace, and return what each printed."""
    namespace, printed = {}, []
    for snippet in chosen:
        code = compile(snippet.code, str(page), "exec")
        with redirect_stdout(io.StringIO()) as output:
            if snippet.runs:
                exec(code, namespace)
        printed.append(output.getvalue())
    return printed


def demo_tokenizer(texts):
    backend = Tokenizer(models.WordLevel(unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    backend.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=tiny.VOCABULARY[:3]))
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", eos_token="<end>")


@pytest.fixture(scope="module")
def provided(tmp_path_factory):
    """What the pages take for granted. A folder with a model's Hub name stands in for that model."""
    folder, stock = tmp_path_factory.mktemp("provided"), tmp_path_factory.mktemp("stock")
    reviews, topics = cbt.load_demo_data("reviews"), cbt.load_demo_data("topics")
    tokenizer = demo_tokenizer([*reviews["text"], *topics["text"]])
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1}
    entailment = {"id2label": {0: "neutral", 1: "entailment"}, "initializer_range": 1.0}
    tiny.backbone("bert", AutoModelForSequenceClassification, **sizes, **entailment).save_pretrained(stock / "encoder")
    tiny.backbone("llama", AutoModelForCausalLM, **sizes).save_pretrained(stock / "decoder")
    for name in ("encoder", "decoder"):
        tokenizer.save_pretrained(stock / name)
    tiny_vision.save_encoder(stock / "siglip")
    tiny_vision.save_captioner(stock / "captioner", "idefics3")
    for kind, names in HUB_NAMES.items():
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(stock / kind)

    for name, rows in {"reviews": reviews[::3], "test": reviews[1::6], "new": reviews[2::30]}.items():
        Dataset.from_dict(rows).to_csv(folder / f"{name}.csv")
    cbt.ConceptSet(CONCEPTS).save(folder / "concepts.yaml")
    tiny_vision.save_images(folder / "photos")
    return folder


@pytest.fixture(scope="module")
def trained(provided, tmp_path_factory):
    """Models like those that the tutorials save, which the other pages load."""
    folder = tmp_path_factory.mktemp("trained")
    encoder, decoder = (provided / HUB_NAMES[kind][0] for kind in ("encoder", "decoder"))
    topics = cbt.load_demo_data("topics").unique("label")
    tiny.scrambled(cbt.CBLLMForCausalLM.from_backbone(decoder, topics)).save_pretrained(folder / "writer")
    classifier = cbt.CBLLMForSequenceClassification.from_backbone(encoder, CONCEPTS)
    tiny.scrambled(classifier).save_pretrained(folder / "classifier")
    return folder


@pytest.fixture
def quick(monkeypatch):
    """Fewer steps, no Hub, a writer of fixed replies, and a search that keeps what random models read."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("cb_transformers.tasks.classification.classifier_epochs", lambda rows: 1)
    monkeypatch.setattr("cb_transformers.tasks.generation.epochs_for", lambda *sizes: 1)
    monkeypatch.setattr("cb_transformers.tasks.image_recipes.FEWEST_STEPS", 1)
    monkeypatch.setattr("cb_transformers.tasks.image_recipes.FEWEST_EPOCHS", 2)
    monkeypatch.setattr("cb_transformers.fitting.calibration.STRENGTHS", (3.0,))
    monkeypatch.setattr("cb_transformers.fitting.sampling.SAMPLE_TOKENS", 4)
    monkeypatch.setattr(torch, "compile", lambda function, fullgraph: function)  # other tests trace the models
    monkeypatch.setattr(tasks, "TASKS", list(tasks.TASKS))
    monkeypatch.setattr(cbt.ChatModel, "reply", lambda _, chats, tokens: [" ".join(CONCEPTS["negative"])] * len(chats))
    for name in (
        "selection.LEAST_GAIN",
        "selection.LEAST_GAIN_PER_ROW",
        "search.LEAST_RELIABILITY",
        "search.LEAST_CLOSENESS",
    ):
        monkeypatch.setattr(f"cb_transformers.labeling.{name}", -1)
    monkeypatch.setattr("cb_transformers.labeling.statements.RESTATING", 2)


@pytest.mark.parametrize("page", [page for page in PAGES if any(snippets(page))], ids=lambda page: page.name)
@pytest.mark.usefixtures("quick")
def test_the_snippets_run(page, provided, trained, tmp_path):
    shutil.copytree(provided, tmp_path, symlinks=True, dirs_exist_ok=True)
    if page.relative_to(ROOT).as_posix() not in TUTORIALS:
        shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    with chdir(tmp_path):
        printed = run_snippets(page, found := list(snippets(page)))
    assert all(text for text, snippet in zip(printed, found, strict=True) if snippet.output)


def test_few_snippets_are_left_out():
    found = [snippet.runs for page in PAGES for snippet in snippets(page)]
    assert len(found) == sum(page.read_text(encoding="utf-8").count("```python") for page in PAGES)
    assert found.count(False) <= 3


def shell_lines(program):
    scripts = (block[3].replace("\\\n", " ") for page in PAGES for block in blocks(page) if block[2] == "bash")
    lines = [shlex.split(line.partition(" > ")[0], comments=True) for each in scripts for line in each.splitlines()]
    found = [words[1:] for words in lines if words[:1] == [program]]
    assert found
    return found


def test_the_commands_parse():
    commands = get_command(app).commands
    for name, *arguments in shell_lines("cb-transformers"):
        commands[name].make_context(name, arguments)


def test_the_scripts_exist():
    for first, *others in shell_lines("python"):
        path = ROOT / (others[0].replace(".", "/") if first == "-m" else first)
        assert path.exists() or path.with_suffix(".py").exists()


def test_the_readmes_links_lead_somewhere():
    """`mkdocs build --strict` checks the manual's."""
    links = re.findall(r"\]\(([^)#]+)", PAGES[0].read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_the_default_models_learn_a_concept(tmp_path):
    rude = [f"The {who} {what}." for who in ("waiter", "host") for what in ("insulted us", "yelled at me")]
    tasty = [f"The {what} was {how}." for what in ("soup", "cake") for how in ("superb", "very tasty")]
    rows = Dataset.from_dict({"text": rude + tasty, "label": ["bad"] * 4 + ["good"] * 4})
    model = cbt.train(rows, tmp_path, concepts=["The staff were rude.", "The food was delicious."], epochs=12)
    batch = model.processing_class(["Our waitress shouted at us.", "The pie was lovely."], padding=True)
    out = model(**batch.convert_to_tensors("pt").to(model.device))
    assert out.logits.argmax(1).tolist() == [0, 1]
    assert out.concepts.argmax(0).tolist() == [0, 1]  # each concept is most active in its own text


@pytest.fixture(scope="module")
def train_once(tmp_path_factory):
    """`cbt.train`, but the README and a tutorial share a model that they train in the same way."""
    train, done = cbt.train, {}

    def remembered(data, out, on_summary=None, **options):
        if (key := repr((data if isinstance(data, str) else data[:], options))) not in done:
            done[key] = tmp_path_factory.mktemp("real"), []
            train(data, done[key][0], on_summary=done[key][1].append, **options)
        if on_summary:
            on_summary(*done[key][1])
        return cbt.load_model(shutil.copytree(done[key][0], out))

    return remembered


def gist(output):
    """What another processor should print too: how each unindented line starts, and a table's first concept."""
    starts = re.findall(r"^[A-Za-z]+", output, re.MULTILINE)
    return starts, re.findall(r"^  logit .*\n +\S+ +(.+?)  ", output, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("name", TUTORIALS)
def test_real_models_print_what_the_page_shows(name, train_once, tmp_path, monkeypatch):
    monkeypatch.setattr(cbt, "train", train_once)
    # With all its samples, calibration alone would take minutes.
    monkeypatch.setattr(
        "cb_transformers.tasks.generation.calibrate",
        lambda model, rows, samples, *others, **settings: calibrate(model, rows, 4, *others, **settings),
    )
    monkeypatch.chdir(tmp_path)
    found = list(snippets(ROOT / name))
    found = found[: max(index for index, snippet in enumerate(found) if snippet.output) + 1]
    for snippet, printed in zip(found, run_snippets(ROOT / name, found), strict=True):
        print(printed)  # to paste into the page
        assert gist(printed) == gist(snippet.output or "")
    if Path("writer").exists():
        check_steering(cbt.load_model("writer", "cpu"))


def check_steering(model):
    """The words may differ on another processor, so an independent model judges a few samples."""
    tokenizer, topics, judge = model.processing_class, model.config.concept_names, cbt.CosineScorer()
    prompts = tokenizer(["Yesterday we saw"] * 12, return_tensors="pt")
    set_seed(0)
    for index, topic in enumerate(topics):
        tokens = model.generate(**prompts, intervene=topic, do_sample=True, max_new_tokens=16)
        judged = judge.cosines(tokenizer.batch_decode(tokens, skip_special_tokens=True), topics).argmax(1)
        assert (judged == index).mean() > 0.5, topic

"""The frozen recipe: from descriptions and from labeled texts, and its small saves."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

import cb_transformers as cbt
from cb_transformers.fitting import pushes
from cb_transformers.fitting.sampling import commonest_stem_share, harps, sample
from cb_transformers.labeling.chat import Chat
from cb_transformers.labeling.examples import write_examples
from cb_transformers.labeling.replies import ReplyJudge, as_statement
from cb_transformers.labeling.scorers import PairScorer
from cb_transformers.reports.replies import Comparison, request_tokens
from cb_transformers.reports.tokens import top_tokens

from .. import tiny
from ..cli.test_commands import run
from ..mock_endpoint import mock_endpoint
from ..processes import forked

DESCRIBED = [{"name": name, "description": f"The reply is about {name}."} for name in tiny.CONCEPTS]
USES = {"has it": {1}, "lacks it": {0}}


def topic_in(text):
    return next((name for name in tiny.CONCEPTS if f"about {name}." in text), None)


def toy_reply(message):
    rng = random.Random(message)
    return " ".join(rng.sample(tiny.WORDS[topic_in(message) or rng.choice(tiny.CONCEPTS)], 5))


class Writer(Chat):
    batch_size, identity = 32, "toy"

    def __init__(self, fails_after=None):
        self.asked, self.fails_after = 0, fails_after

    def reply(self, conversations, max_new_tokens):
        if self.fails_after is not None and self.asked >= self.fails_after:
            raise ConnectionError("gone")
        self.asked += len(conversations)
        return [toy_reply(each[-1]["content"]) for each in conversations]

    def agreement(self, conversations):
        raise NotImplementedError


class Alike:
    def embed(self, texts, as_queries=False):
        return np.ones((len(texts), 1))


class Scorer(PairScorer):
    batch_size, description, shortlister = 64, "a word list", Alike()

    def load(self):
        pass

    def _settings(self):
        return "toy"

    def _score_batch(self, pairs):
        return [share_of(topic_in(claim), text) for text, claim in pairs]


def share_of(topic, text):
    words = [word for word in text.split() if word not in tiny.FILLERS]
    return sum(word in tiny.WORDS.get(topic, ()) for word in words) / max(1, len(words))


@pytest.fixture(autouse=True)
def quick(monkeypatch, short_calibration):
    # A narrow state needs a longer push.
    monkeypatch.setattr(pushes, "ALONE", [each._replace(steps=30, size=0.2) for each in pushes.ALONE])
    monkeypatch.setattr(pushes, "TOGETHER", pushes.Schedule(steps=60, tokens=300, size=0.2))
    monkeypatch.setattr("cb_transformers.reports.replies.REPLY_TOKENS", 6)


@pytest.fixture
def base(pretrained, tmp_path):
    folder = tmp_path / "models" / "base"
    AutoModelForCausalLM.from_pretrained(pretrained, max_position_embeddings=128).save_pretrained(folder)
    tiny.chat_tokenizer().save_pretrained(folder)
    return folder


def described(base, out, concepts=DESCRIBED[:2], **settings):
    settings = {"writer": Writer(), "scorer": Scorer()} | ({"backbone": base} if base else {}) | settings
    return cbt.train(None, out, task="generate", concepts=concepts, **settings)


def frozen(base, **kwargs):
    return tiny.scrambled(cbt.CBLLMForCausalLM.from_backbone(base, tiny.CONCEPTS, recipe="frozen", **kwargs))


def topic_share(model, topic, intervene, prompt):
    samples = sample(model, [prompt] * 48, [intervene] * 48, tokens=6, fewest_tokens=3)
    return share_of(topic, " ".join(model.processing_class.batch_decode(samples)))


def test_descriptions_alone_give_concepts_that_steer_and_are_read(base, tmp_path):
    summary = []
    model = described(base, tmp_path / "out", on_summary=summary.append)
    prompt = request_tokens(model, "the")
    for index, topic in enumerate(tiny.CONCEPTS[:2]):
        plain, on = (topic_share(model, topic, each, prompt) for each in (None, {topic: "on"}))
        assert on > max(0.8, plain + 0.2)
        invited = [*prompt, tiny.VOCABULARY.index(tiny.WORDS[topic][0])]
        assert topic_share(model, topic, {topic: "off"}, invited) < topic_share(model, topic, None, invited) / 2
        read = model(**tiny.batch(model, [" ".join(words) for words in tiny.WORDS.values()])).text_concepts
        assert read[:, index].argmax() == index
        assert f"\n{topic}: " in summary[0]
    assert summary[0].count("of 16 replies are good; with a system prompt") == 2
    assert "good replies: sport" in (tmp_path / "out" / "README.md").read_text()

    examples = list(map(json.loads, (tmp_path / "out" / "examples.jsonl").read_text().splitlines()))
    assert {each["source"] for each in examples} == {"model-written by Writer"}
    shares = {use: {share_of(e["concept"], e["reply"]) for e in examples if e["used_as"] == use} for use in USES}
    assert shares == USES


def test_a_later_concept_changes_no_other_and_a_reworded_one_starts_again(base, tmp_path):
    first, writer = described(base, tmp_path / "first"), Writer()
    later = [DESCRIBED[0], {"name": "food", "description": "It is about sky."}, DESCRIBED[2]]
    second = described(None, tmp_path / "second", later, start_from=tmp_path / "first", writer=writer)
    assert second.config.concept_names == tiny.CONCEPTS
    assert writer.asked == 2 * 2 * 96  # the plain replies are cached
    before, after = (each(**tiny.batch(first), intervene="sport") for each in (first, second))
    assert_close(after.logits, before.logits)
    assert_close(after.concepts[..., 0], before.concepts[..., 0])
    assert topic_share(second, "sky", {"food": "on"}, request_tokens(second, "the")) > 0.8
    lines = (tmp_path / "second" / "examples.jsonl").read_text().splitlines()
    assert [json.loads(line)["concept"] for line in lines[::288]] == tiny.CONCEPTS


def test_an_interrupted_run_asks_for_no_reply_twice(base, tmp_path):
    writer = Writer(fails_after=320)
    with pytest.raises(ConnectionError):
        described(base, tmp_path / "out", writer=writer)
    writer.fails_after = None
    described(base, tmp_path / "out", writer=writer)
    assert writer.asked == 5 * 96


def test_a_writer_that_seldom_obeys_is_shown_its_best_replies():
    class Reluctant(Writer):
        def reply(self, conversations, max_new_tokens):
            self.shown = [turn["content"] for each in conversations for turn in each if turn["role"] == "assistant"]
            heeded = [len(each) > 1 or each[0]["content"].startswith("ask 1") for each in conversations]
            replies = super().reply(conversations, max_new_tokens)
            return [
                reply if heeds and topic_in(each[-1]["content"]) else " ".join(tiny.WORDS["sky"][:5])
                for reply, heeds, each in zip(replies, heeded, conversations, strict=True)
            ]

    writer, requests = Reluctant(), [f"ask {number}" for number in range(40)]
    examples = write_examples(writer, ReplyJudge(Scorer()), "The reply is about sport.", requests)
    having = [each for each in examples if each.used_as == "has it"]
    assert {each.request for each in having} == set(requests)
    assert len(examples) == 3 * 40 + 29  # eleven requests had been answered well
    assert {share_of("sport", reply) for reply in writer.shown} == {1}


@pytest.mark.parametrize(
    ("statement", "naming"), [("It is formal.", "A Formal note"), ("It gives advice.", "This gives advice")]
)
def test_a_reply_that_only_names_its_concept_is_not_shown_to_the_writer(statement, naming):
    scores, writer, scorer, shown = {naming: 1, "Dear Sir": 0.6, "hi": 0}, Writer(), Scorer(), set()

    def reply(conversations, max_new_tokens):
        shown.update(turn["content"] for each in conversations for turn in each if turn["role"] == "assistant")
        asked = [each[-1]["content"] for each in conversations]
        return [{"a": naming, "b": "Dear Sir"}.get(each[0], "hi") if statement in each else "hi" for each in asked]

    writer.reply, scorer._score_batch = reply, lambda pairs: [scores[text] for text, _ in pairs]
    write_examples(writer, ReplyJudge(scorer), statement, ["a1", "a2", "b1", "b2", "b3", "c1", "c2"])
    assert shown == {"Dear Sir"}


def test_no_request_is_asked_again_once_each_has_its_example():
    writer, requests = Writer(), [f"ask {number}" for number in range(9)]
    examples = write_examples(writer, ReplyJudge(Scorer()), "The reply is about sport.", requests)
    assert 2 <= sum(each.used_as == "has it" for each in examples) < 32
    assert writer.asked == len(examples) == 3 * 9


def test_a_file_of_the_users_is_not_replaced_by_the_examples(base, tmp_path):
    (tmp_path / "examples.jsonl").write_text("mine")
    with pytest.raises(FileExistsError, match="your own"):
        described(base, tmp_path, overwrite=True)
    assert (tmp_path / "examples.jsonl").read_text() == "mine"


def test_a_concept_with_no_confirmed_example_is_named_and_never_steers(base, tmp_path):
    summary = []
    model = described(base, tmp_path / "out", [DESCRIBED[0], "rhymes"], on_summary=summary.append)
    assert "rhymes was not trained: the scorer confirmed 0 examples" in summary[0]
    for settings in ({"intervene": "rhymes"}, {"stop_on": {"rhymes": 0.5}}):
        with pytest.raises(ValueError, match="'rhymes' was never trained"):
            model.generate(**tiny.batch(model), **settings)
    with pytest.raises(ValueError, match="rhymes was not trained"):
        described(base, tmp_path / "none", ["rhymes"])


@pytest.mark.parametrize("recipe", ["default", "frozen"])
@pytest.mark.parametrize("intervene", ["sky", {"sky": "off"}, [None, {"sky": 2}, None]])
def test_a_new_model_refuses_to_steer(recipe, intervene):
    model = tiny.language_model(recipe=recipe)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="'sky' was never trained"):
            call(**tiny.batch(model), intervene=intervene)


def test_the_command_takes_no_data_and_a_writer_at_an_endpoint(base, tmp_path, monkeypatch):
    monkeypatch.setattr("cb_transformers.tasks.described.choose_scorer", lambda *_, **__: Scorer())
    cbt.ConceptSet(DESCRIBED[:1]).save(file := tmp_path / "concepts.yaml")
    flags = ["--task", "generate", "--concepts", file, "--backbone", base, "--out", tmp_path / "out"]
    with mock_endpoint(toy_reply) as server:
        assert "\nsport: " in run("train", *flags, "--endpoint", server.url, "--writer", "m").stdout
    reply = run("generate", tmp_path / "out", "the", "--intervene", "sport", "--temperature", 0).stdout
    assert share_of("sport", reply) > 0.5


def test_a_backbone_in_four_bits_writes_its_own_examples(base, tmp_path, monkeypatch):
    monkeypatch.setattr("cb_transformers.labeling.examples.REPLY_TOKENS", 5)
    monkeypatch.setattr("cb_transformers.tasks.described.FEWEST_EXAMPLES", 1)
    # It cannot read the description, so the scorer must find the concept in what that happens to change.
    scorer = Scorer()
    scorer._score_batch = lambda pairs: [float(random.Random(text).random() < 0.5) for text, _ in pairs]
    settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    stock = AutoModelForCausalLM.from_pretrained(base, **settings)
    stock.generation_config.suppress_tokens = [0, tiny.PAD, tiny.END]  # or it would often say nothing
    cbt.train(None, tmp_path / "out", task="generate", concepts=DESCRIBED[:1], backbone=stock, scorer=scorer)
    assert "model-written by base" in (tmp_path / "out" / "examples.jsonl").read_text()
    assert all("cb_bottleneck" in key for key in load_file(tmp_path / "out" / "model.safetensors"))
    model, ids = AutoModel.from_pretrained(tmp_path / "out", **settings), torch.tensor([[2, 9, 10]])
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert not torch.equal(model(ids, intervene="sport").logits, stock(ids).logits)


def test_labeled_texts_take_the_same_route(pretrained, tmp_path):
    model = cbt.train(tiny.topic_data(150), tmp_path, task="generate", recipe="frozen", backbone=pretrained)
    for topic in tiny.CONCEPTS:
        assert topic_share(model, topic, {topic: "on"}, [tiny.END]) > 0.8
    ids = torch.tensor([[2, 9, 10]])
    assert torch.equal(model(ids).logits, AutoModelForCausalLM.from_pretrained(pretrained)(ids).logits)
    assert cbt.audit(model, tiny.topic_data(30, 1), scorer=None).to_dict()["concept_auc"]["value"] > 0.9


def test_concepts_that_mostly_share_texts_can_be_set_against_each_other(pretrained, tmp_path):
    rng, kinds = random.Random(0), [["sport", "food"]] * 6 + [["sport"], ["food"]] + [["sky"]] * 4
    topics = kinds * 20
    texts = [" ".join(rng.choice(tiny.WORDS[rng.choice(some)]) for _ in range(6)) for some in topics]
    columns = {name: [float(name in some) for some in topics] for name in tiny.CONCEPTS}
    data, settings = Dataset.from_dict({"text": texts} | columns), {"task": "generate", "recipe": "frozen"}
    model = cbt.train(data, tmp_path / "first", backbone=pretrained, concepts=tiny.CONCEPTS, **settings)
    assert model.bottleneck.off_waits.tolist() == model.bottleneck.push_out.flatten(1).any(1).tolist() == [1, 1, 0]
    for on, off in (("sport", "food"), ("food", "sport")):
        assert topic_share(model, on, {on: "on", off: "off"}, [tiny.END]) > 0.8

    more = data.add_column("games", columns["sport"]).add_column("meals", columns["food"])
    later = cbt.train(more, tmp_path / "later", start_from=tmp_path / "first", concepts=["games", "meals"], **settings)
    for name, tensor in model.bottleneck.state_dict().items():
        assert torch.equal(later.bottleneck.state_dict()[name].flatten()[: tensor.numel()], tensor.flatten()), name


@pytest.mark.parametrize(
    ("second", "shared_rows", "expected"),
    [([-1, 0.5], 10, [0, 1]), ([1, 0.5], 10, [0, 1]), ([0.1, 1], 10, []), ([-1, 0.5], 1, [])],
)
def test_concepts_are_entangled_if_they_share_both_rows_and_a_direction(second, shared_rows, expected, base):
    model = frozen(base)
    model.bottleneck.push_bias.data.zero_()[:, 0, :2] = torch.tensor([[1, 0], second, [1, 0]])
    labels = torch.tensor([[1, 0, 0], [0, 1, torch.nan], [0, 0, 1]] * 20 + [[1, 1, 0]] * shared_rows)
    assert pushes.entangled(model, [0, 1, 2], labels) == expected
    assert pushes.entangled(model, [1], labels) == pushes.entangled(model, [], labels) == []


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (None, {"task": "classify"}, "Give DATA"),
        (None, {"concepts": None}, "or `concepts`"),
        (None, {"epochs": 2}, "`epochs` does not apply"),
        (None, {"text_column": "a"}, "does not apply, since there is no data"),
        (None, {"recipe": "published"}, "`recipe` does not apply"),
        (None, {}, "must be a chat model"),
        (tiny.class_data(), {"task": "classify", "recipe": "frozen"}, "has the frozen recipe"),
    ],
)
def test_what_cannot_work_is_refused(data, settings, message, pretrained, tmp_path):
    with pytest.raises(ValueError, match=message):
        cbt.train(data, tmp_path, **{"task": "generate", "concepts": ["a"], "backbone": pretrained} | settings)


@pytest.mark.parametrize("family", tiny.DECODERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_save_holds_no_backbone_and_unsteered_is_the_backbone(family, dtype, tmp_path):
    base = tiny.save_backbone(tmp_path / "base", family, AutoModelForCausalLM)
    (model := frozen(base, dtype=dtype)).save_pretrained(tmp_path / "out")
    assert all("cb_bottleneck" in key for key in load_file(tmp_path / "out" / "model.safetensors"))
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "out").glob("*.json"))
    loaded, ids = AutoModel.from_pretrained(tmp_path / "out", dtype=dtype), torch.tensor([[2, 9, 10], [2, 4, 20]])
    theirs = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)(ids).logits
    steered = loaded(ids, intervene=[None, {"sky": "on"}]).logits
    assert torch.equal(loaded(ids).logits, theirs)
    assert [torch.equal(*pair) for pair in zip(steered, theirs, strict=True)] == [True, False]
    assert torch.equal(steered, model(ids, intervene=[None, {"sky": "on"}]).logits)
    assert AutoModel.from_pretrained(tmp_path / "out").dtype == torch.float32


def test_a_backbone_that_moved_or_changed_is_named(base, tmp_path):
    frozen(base).save_pretrained(out := tmp_path / "out")
    moved = shutil.move(base, tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="Move the two together"):
        AutoModel.from_pretrained(out)
    AutoModel.from_pretrained(out, backbone=moved).save_pretrained(out)
    assert AutoModel.from_pretrained(out).config.backbone_name == str(moved)
    tiny.backbone("llama", AutoModelForCausalLM).save_pretrained(moved)
    with pytest.raises(ValueError, match="trained on other weights"):
        AutoModel.from_pretrained(out)


@pytest.mark.parametrize("case", ["changed", "over its backbone", "for the hub"])
def test_a_backbone_that_could_not_be_found_again_is_saved_too(case, base, tmp_path):
    model, out = frozen(base), base if case == "over its backbone" else tmp_path / "out"
    model.model.backbone.norm.weight.add_(case == "changed")
    expected = model(**tiny.batch(model), intervene="sky").logits
    model.save_pretrained(out, repo_id="team/writer" if case == "for the hub" else None)
    moved = shutil.move(out, tmp_path / "models" / "moved")
    assert_close(AutoModel.from_pretrained(moved)(**tiny.batch(model), intervene="sky").logits, expected)


def test_it_loads_and_steers_without_the_package(base, tmp_path):
    (model := frozen(base)).save_pretrained(tmp_path / "out")
    script = (
        "import sys, torch; sys.modules['cb_transformers'] = None\n"
        "from transformers import AutoModel\n"
        "model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)\n"
        "print(model(torch.tensor([[2, 9]]), intervene='sky').logits.tolist())"
    )
    logits = json.loads(forked("-c", script, tmp_path / "out", HF_MODULES_CACHE=str(tmp_path / "code")))
    assert_close(torch.tensor(logits), model(torch.tensor([[2, 9]]), intervene="sky").logits)


def test_an_explanations_pushes_are_what_the_logits_gained(base):
    model, ids = frozen(base), [2, 9, 10, 20]
    shown = [
        torch.tensor([token.pushes["sky"] for token in cbt.explain(model, ids, intervene=each, top=None).tokens])
        for each in ("sky", None)
    ]
    gained = (model(torch.tensor([ids]), intervene="sky").logits - model(torch.tensor([ids])).logits)[0, :-1]
    assert_close(shown[0] - shown[1], (gained - gained.mean(1, keepdim=True))[range(3), ids[1:]], atol=1e-4, rtol=0)


def test_only_a_concept_that_was_set_has_pushes_and_each_favors_its_own_tokens(base, tmp_path):
    model = described(base, tmp_path / "out")
    tokens = cbt.explain(model, [2, 9, 10, 20], intervene="sport", top=None).tokens
    assert all(token.pushes["sport"] != 0 == token.pushes["food"] for token in tokens[1:])
    for topic, favored in top_tokens(model, model.processing_class).items():
        assert favored[0] in tiny.WORDS[topic]


@pytest.mark.parametrize("layer", [0, 1])
def test_a_push_enters_at_its_layer_and_changes_no_reading(layer, base):
    model = frozen(base, bottleneck_layer=layer)
    plain, steered = (model(**tiny.batch(model), intervene=each, output_hidden_states=True) for each in (None, "sky"))
    assert torch.equal(plain.predicted_concepts, steered.predicted_concepts)
    assert torch.equal(model.model(**tiny.batch(model)).backbone_state, plain.hidden_states[layer])
    assert torch.equal(plain.hidden_states[1], steered.hidden_states[1]) == (layer == 1)


@pytest.mark.parametrize(("recipe", "layer"), [("frozen", 2), ("frozen", -1), ("default", 1)])
def test_a_layer_that_cannot_be_is_refused(recipe, layer):
    with pytest.raises(ValueError, match="`bottleneck_layer`"):
        tiny.language_model(recipe=recipe, bottleneck_layer=layer)


def test_raising_leaves_the_request_alone_and_lowering_does_not(base, tmp_path):
    model = described(base, tmp_path / "out", DESCRIBED[:1])
    ids = torch.tensor([request_tokens(model, "why ask") + model.processing_class.encode(toy_reply("a"))[-4:]])
    states = model.bottleneck.standardize(model.model(ids).backbone_state[0])
    in_reply = model.bottleneck.in_reply(states)
    assert in_reply[:-5].max() < 0 < in_reply[-4:].min()
    model.bottleneck.in_reply.bias.data.fill_(-200)
    plain, on, off = (model(ids, intervene=each).logits for each in (None, "sport", {"sport": "off"}))
    assert torch.equal(on, plain)
    assert not torch.equal(off, plain)


@pytest.mark.parametrize(("food", "strength"), [(0.0, 2.0), (0.5, 8 / 3), (0.9, 3.0), (1.0, 3.0)])
def test_a_concept_that_is_on_holds_the_others_to_its_strength_until_it_shows(food, strength, base):
    model, ids = frozen(base), torch.tensor([[2, 9, 10]] * 2)
    model.bottleneck.strength.copy_(torch.tensor([3.0, 2.0, 1.0]))
    model.bottleneck.held_strength.fill_(0.7)
    model.bottleneck.reader.weight.data.zero_()
    model.bottleneck.reader.bias.data.copy_(torch.tensor([0.2, food, 0.1]).logit())
    out = model(ids, intervene=[{"sport": "on", "food": "on", "sky": 0.5}, {"sport": "on", "food": 1}])
    together, alone = (out.concepts - out.predicted_concepts)[:, 0]
    in_full = torch.tensor([0.8 * strength + 0.14, 2 - 1.3 * food])
    assert_close(together, torch.tensor([*in_full * (in_full.max() / in_full.sum()) ** 0.3, 0.4]))
    assert_close(alone, torch.tensor([0.8 * 3 + 0.14, 1 - food, 0]))


def test_the_moves_of_training_are_added_as_they_are(base):
    model, moves = frozen(base), torch.tensor([1, -0.4, 1])
    out = model(torch.tensor([[2, 9, 10]]), intervene=torch.stack([moves, torch.ones(3)])[None])
    assert_close(out.concepts, out.predicted_concepts + moves)


def test_a_focused_reading_finds_a_concept_that_one_token_shows(base):
    bottleneck, logits = frozen(base).bottleneck, torch.tensor([-3.0, 4, -3, -3, torch.nan])[:, None].expand(2, -1, 3)
    bottleneck.focus.copy_(torch.tensor([0.0, 1, 1]))
    text, empty = bottleneck.read_text(logits, torch.tensor([[1, 1, 1, 1, 0], [0] * 5]).bool())
    assert_close(text[0], torch.tensor(-1.6).sigmoid())
    assert text[1] > 0.97
    assert empty.tolist() == [0.5] * 3


def test_a_steered_pass_compiles_whole_and_takes_checkpointed_gradients(base):
    model, ids = frozen(base), torch.tensor([[2, 9, 10]])
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    for rule in map(model.encode_intervention, ["sky", "food"]):
        assert_close(compiled(ids, intervene=rule, use_cache=False).logits, model(ids, intervene=rule).logits)

    def gradient():
        loss = model.train()(ids, labels=ids, intervene="sky", use_cache=False).loss
        return torch.autograd.grad(loss, model.bottleneck.push_bias)

    expected = gradient()
    model.gradient_checkpointing_enable()
    assert_close(gradient(), expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_frozen_head_is_not_copied_for_each_row(rows, base):
    model = frozen(base)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.tensor([[2, 9, 10]] * rows), logits_to_keep=1)
    shapes = [each.input_shapes[1] for each in profile.events() if each.name in ("aten::mm", "aten::bmm")]
    assert shapes[-1] == [32, len(tiny.VOCABULARY)]


def test_the_trainer_points_to_train(base, tmp_path):
    with pytest.raises(ValueError, match="needs no trainer"):
        cbt.CBTrainer(frozen(base), tiny.arguments(tmp_path), train_dataset=tiny.topic_data())


@pytest.mark.parametrize(
    ("description", "statement"),
    [
        ("talks about the sea", "The reply talks about the sea."),
        ("formal", "The reply is formal."),
        ("serious", "The reply is serious."),
        ("the reply rhymes", "The reply rhymes."),
        ("Be brief!", "Be brief!"),
    ],
)
def test_a_fragment_becomes_a_sentence(description, statement):
    assert as_statement(description) == statement


def test_the_summary_says_where_a_prompt_does_better():
    for ours, theirs in ((1, 2), (2, 2)):
        lines = Comparison(np.arange(3) < ours, np.arange(3) < theirs, "a", "b").lines("formal")
        assert ("does better" in "".join(lines)) == (theirs > ours)


def test_harping_is_found_where_no_bigram_repeats():
    assert harps("Miser Films made Film after filming films")
    assert not harps("The cat sat on the mat, and the dog lay by the door.")


def test_garbled_text_harps_and_a_script_without_spaces_does_not():
    assert harps("II-I-I-I-I-I")
    assert harps("As a maker,I'mthespecialistinhealthcare.Iworkinhotels")
    assert harps("which becomes money before you start a loan".replace(" ", "\xa0"))
    assert not harps("今天早上我们一起去海边散步然后在附近的小饭馆吃了一顿很好吃的午饭再坐火车回家休息")


@given(st.text())
def test_the_stem_share_is_a_share_that_repeating_never_lowers(text):
    assert 0 <= commonest_stem_share(text) <= commonest_stem_share(f"{text} {text}") < 1

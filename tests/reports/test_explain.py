"""`cbt.explain` and `cbt.explain_model`, for the three models."""

import json
from functools import cache
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import cb_transformers as cbt
from cb_transformers.reports import words
from cb_transformers.reports.decisions import make_win, overturn

from .. import tiny
from .. import tiny_tokenizers as real
from .. import tiny_vision as vision

LABELS = ["a", "b", "c"]
texts = st.lists(st.sampled_from(tiny.VOCABULARY[3:]), min_size=1, max_size=9).map(" ".join)
settings = st.dictionaries(st.sampled_from(tiny.CONCEPTS), st.sampled_from(["on", "off", 0.25, -2]))


@cache
def classifier(**config):
    build = cbt.CBLLMForSequenceClassification.from_backbone
    return tiny.scrambled(
        build(tiny.backbone("bert"), tiny.CONCEPTS, LABELS, processing_class=tiny.tokenizer(), **config)
    )


def total(facts):
    return facts["bias"] + facts["remainder"] + sum(each["contribution"] for each in facts["concepts"])


@given(st.lists(st.tuples(texts, settings), min_size=1, max_size=4), st.permutations([0, 1, 2]), st.integers(0, 3))
def test_the_parts_add_up_to_the_models_logit(rows, order, top):
    model, (inputs, intervene) = classifier(), map(list, zip(*rows, strict=True))
    logits = model(**tiny.batch(model, inputs), intervene=intervene).logits.detach()
    first, second = order[:2]
    for asked, expected in [
        ({}, logits.amax(1)),
        ({"label": LABELS[first]}, logits[:, first]),
        ({"label": first, "against": LABELS[second]}, logits[:, first] - logits[:, second]),
    ]:
        found = cbt.explain(model, inputs, intervene=intervene, top=top, **asked).to_dict()["explanations"]
        assert [total(facts) for facts in found] == pytest.approx(expected.tolist(), abs=1e-4)
        assert [facts["logit"] for facts in found] == pytest.approx(expected.tolist(), abs=1e-4)
        assert [set(facts.get("intervened", ())) for facts in found] == list(map(set, intervene))
        assert all(len(facts["concepts"]) <= top for facts in found)


@given(texts, st.sampled_from([None, *LABELS]))
def test_a_flip_gives_the_answer_that_it_promises(text, label):
    model = classifier()
    flip, batch = cbt.explain(model, [text], label=label)[0].flip, tiny.batch(model, [text])
    before = LABELS[model(**batch).logits.argmax()]
    if label in (None, before) or flip:
        assert LABELS[model(**batch, intervene=flip.intervene).logits.argmax()] == flip.label != before
        assert label in (None, before, flip.label)


@given(st.integers(0, 1000))
def test_no_smaller_set_of_changes_overturns_a_decision(seed):
    generator = np.random.default_rng(seed)
    weight, bias, kept = generator.normal(size=(3, 4)), generator.normal(size=3), generator.random(4) > 0.2
    concepts = generator.random(4) * kept
    best = (logits := weight @ concepts + bias).argmax()

    def winner(changes):
        assert all(kept[index] or not value for index, value in changes.items())
        return (weight @ [changes.get(index, value) for index, value in enumerate(concepts)] + bias).argmax()

    sets = (
        dict(zip(indices, values, strict=True))
        for size in range(1, 5)
        for indices in combinations(np.flatnonzero(kept), size)
        for values in product([0, 1], repeat=size)
    )
    fewest = next((len(changes) for changes in sets if winner(changes) != best), 0)
    rivals = np.arange(3) != best
    changes = overturn(weight[best] - weight[rivals], logits[best] - logits[rivals], concepts, kept) or {}
    assert len(changes) == fewest
    assert (winner(changes) != best) == bool(fewest)
    if changes := make_win(weight, bias, concepts, kept, (best + 1) % 3):
        assert winner(changes) == (best + 1) % 3


def test_a_multi_label_flip_crosses_the_labels_threshold():
    model = tiny.scrambled(tiny.classifier(problem_type="multi_label_classification"))
    model.bottleneck.thresholds.copy_(model(**tiny.batch(model, ["soup"])).logits[0].sigmoid().detach() - 0.01)
    explanation = cbt.explain(model, "soup")
    assert explanation.labels == tiny.LABELS
    assert explanation.label not in cbt.explain(model, "soup", intervene=explanation.flip.intervene).labels


def test_words_add_up_to_what_the_text_adds_to_a_concepts_logit(monkeypatch):
    monkeypatch.setattr(words, "STEPS", 200)
    model, text = classifier(), "the  ball and rain"
    [scored] = words.word_scores(model, model.processing_class, text, [1])
    whole, blank = model(**tiny.batch(model, [text, "? ? ? ?"])).concepts[:, 1].logit().tolist()
    assert [text[word.start : word.end] for word in scored] == text.split()
    assert sum(word.score for word in scored) == pytest.approx(whole - blank, abs=0.01)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        *((kind, "the soup  was cold", "the|soup|was|cold") for kind in real.TOKENIZERS),
        ("llama", "汤很好喝, so\ngood", "汤|很|好喝|,|so|good"),
        ("gpt2", "汤很好 नमस्ते", "汤|很|好|नमस्ते"),
        ("byt5", "汤很好a", "汤|很|好|a"),
    ],
)
def test_words_are_words_with_any_tokenizer(kind, text, expected):
    model = real.classifier(real.TOKENIZERS[kind](), format_version=1)  # where every word has a say
    [scored] = words.word_scores(model, model.processing_class, text, [0])
    assert [word.text for word in scored] == [text[word.start : word.end] for word in scored] == expected.split("|")
    assert all(word.score for word in scored)


@pytest.mark.parametrize("kind", ["gemma", "phobert"])
@pytest.mark.parametrize(("side", "read"), [("right", "ab c"), ("left", "e fg")])
def test_the_words_of_a_text_that_was_cut_are_those_that_were_read(kind, side, read):
    model = real.classifier(real.TOKENIZERS[kind]())
    tokenizer = model.processing_class
    tokenizer.truncation_side, model.config.max_seq_length = side, len(tokenizer(read)["input_ids"])
    [cut], [alone] = (words.word_scores(model, tokenizer, text, [0]) for text in ("ab c d e fg", read))
    assert [(word.text, word.score) for word in cut] == [(word.text, word.score) for word in alone]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "byt5"])
def test_a_character_of_several_tokens_is_shown_with_all_their_pushes(kind):
    explanation = cbt.explain(real.language_model(real.TOKENIZERS[kind]()), "汤\n")
    assert [token.text for token in explanation.tokens][-4:] == ["", "", "汤", "\n"]
    for index, token in enumerate(explanation.tokens):
        token.pushes["sky"] = float(index >= len(explanation.tokens) - 4)
    assert r"汤 +3.00, '\n' +1.00" in str(explanation)


def test_top_tokens_are_never_blank():
    tokens = cbt.explain_model(real.language_model(real.sentencepiece())).tokens["sky"]
    assert len(tokens) == 10
    assert any(token.startswith("<0x") for token in tokens)
    assert all(token.strip(" \ufffd") for token in tokens)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_any_column_of_texts_is_explained_in_order(kind):
    model = tiny.scrambled(tiny.KINDS[kind][0]())
    expected = cbt.explain(model, tiny.TEXTS)
    for column in (pd.Series(tiny.TEXTS, index=[2, 0, 7]), np.array(tiny.TEXTS), tuple(tiny.TEXTS)):
        assert cbt.explain(model, column) == expected
    with pytest.raises(ValueError, match="Row 0 of `inputs`"):
        cbt.explain(model, pd.DataFrame({"text": tiny.TEXTS}))
    with pytest.raises(ValueError, match="not UTF-8"):
        cbt.explain(model, "caf\udce9")
    with pytest.raises(TypeError, match="`intervention`"):
        cbt.explain(model, "soup", intervention="sky")


def test_a_series_of_conversations_is_explained():
    model, data = tiny.scrambled(tiny.chat_model()), tiny.chat_data(2)
    assert cbt.explain(model, data.to_pandas()["messages"]) == cbt.explain(model, data)


@pytest.mark.parametrize("inputs", [[tiny.END, 5, 6], [{"role": "assistant", "content": "soup"}]])
def test_a_prompt_that_does_not_belong_to_the_inputs_is_refused(inputs):
    with pytest.raises(ValueError, match="`prompt`"):
        cbt.explain(tiny.chat_model(), inputs, prompt="rain")


def test_a_trained_model_points_at_the_word_of_its_concept(tmp_path):
    model = tiny.classifier()
    cbt.CBTrainer(model, tiny.arguments(tmp_path, learning_rate=1e-3), train_dataset=tiny.class_data(320)).train()
    explanation = cbt.explain(model, "the a soup of on")
    assert (explanation.label, explanation.concepts[0].name) == ("indoors", "food")
    assert explanation.concepts[0].words[0].text == "soup"
    assert "[the a soup of on]" in str(explanation)

    overview = cbt.explain_model(model, tiny.topic_data(30), top=2).to_dict()
    assert next(iter(overview["classes"]["indoors"])) == "food"
    for concept, examples in overview["examples"].items():
        assert [each["text"].split()[0] in tiny.WORDS[concept] for each in examples] == [True, True]


def test_images_are_explained_from_files_images_and_data_sets(tmp_path):
    model, image = tiny.scrambled(vision.classifier()), vision.typical_image("lime")
    image.save(tmp_path / "lime.png")
    logits = model(**vision.batch(model, ["lime"]), intervene="thin stem").logits
    for given_as in (image, tmp_path / "lime.png", str(tmp_path / "lime.png")):
        explanation = cbt.explain(model, given_as, intervene="thin stem")
        assert total(explanation.to_dict()) == pytest.approx(logits.max().item(), abs=1e-4)
    assert "data:image/jpeg" in explanation.to_html()
    assert len(cbt.explain(model, vision.image_data(20))) == 20
    assert "data:image/jpeg" in cbt.explain_model(model, vision.image_data(6)).to_html()


@pytest.mark.parametrize(("recipe", "exclusive"), [("default", True), ("default", False), ("published", False)])
def test_a_push_is_what_a_concept_adds_to_the_tokens_logit_beyond_the_mean(recipe, exclusive):
    model = tiny.scrambled(tiny.language_model(exclusive=exclusive, recipe=recipe))
    without = {"sky": 0} | ({"sport": 0, "food": 0} if exclusive else {})
    ids = model.generate(**tiny.batch(model, ["the"]), intervene="sky", max_new_tokens=4, suppress_tokens=[0, 1, 2])
    explanation = cbt.explain(model, ids[0], prompt="the", intervene="sky")
    steered = model(ids, intervene="sky")
    difference = (steered.logits - model(ids, intervene=without).logits)[0, 1:-1]
    expected = difference.gather(1, ids[0, 2:, None])[:, 0] - difference.mean(1)
    assert [token.pushes["sky"] for token in explanation.tokens] == pytest.approx(expected.tolist(), abs=2e-3)
    read = [token.concepts["food"] for token in explanation.tokens]
    assert read == pytest.approx(steered.predicted_concepts[0, 2:, 1].tolist(), abs=1e-5)
    assert next(iter(explanation.concepts)) == "sky"
    text = "".join(token.text for token in explanation.tokens)
    assert cbt.explain(model, text, prompt="the", intervene="sky") == explanation


def test_generated_rows_are_explained_without_their_padding_and_chats_from_their_reply():
    model = tiny.scrambled(tiny.chat_model())
    found = cbt.explain(model, tiny.batch(model)["input_ids"])
    assert ["".join(token.text for token in each.tokens).strip() for each in found] == tiny.TEXTS
    reply = cbt.explain(model, [{"role": "user", "content": "the"}, {"role": "assistant", "content": "soup"}])
    assert [token.text.strip() for token in reply.tokens] == ["soup", "<end>"]


def test_a_class_lists_the_concepts_in_its_favor_first():
    model = tiny.classifier()
    model.bottleneck.head.weight.data = torch.tensor([[-9.0, 1, 2], [0, -1, -2]])
    classes = cbt.explain_model(model, top=2).classes
    assert [list(weights) for weights in classes.values()] == [["sky", "food"], ["sky", "food"]]


def test_a_concepts_top_token_is_the_one_that_it_favors_most():
    model = tiny.scrambled(tiny.language_model())
    start = torch.tensor([[tiny.END]])
    pushed = model(start, intervene={"sky": 1}).logits - model(start, intervene={"sky": 0}).logits
    assert cbt.explain_model(model).tokens["sky"][0] == tiny.VOCABULARY[3 + pushed[0, 0, 3:].argmax()]


def test_removals_and_meaningless_names_are_said():
    model = tiny.scrambled(tiny.classifier(concepts_supervised=False))
    model.remove_concepts("food")
    explanation = cbt.explain(model, "soup")
    assert (explanation.removed, "food" in [each.name for each in explanation.concepts]) == (["food"], False)
    assert "mean nothing" in json.dumps(explanation.to_dict())
    assert "mean nothing" in explanation._repr_html_()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_markup_and_escapes_stay_text(kind):
    nasty = "<script>alert(1)</script>\x1b[2J\u202e"
    model = tiny.scrambled(tiny.KINDS[kind][0]())
    model.config.concept_names[0] = nasty
    if kind == "classifier":
        model.config.id2label = {0: f"{nasty}0", 1: f"{nasty}1"}
    rows = tiny.topic_data(3).map(lambda row: {"text": f"{row['text']} {nasty}"})
    for shown in (cbt.explain(model, rows[0]["text"]), cbt.explain(model, rows), cbt.explain_model(model, rows)):
        assert "<script>alert(1)</script>\\x1b[2J" in str(shown)
        assert not set("\x1b\u202e") & set(str(shown) + shown.to_html())
        assert "<script" not in shown.to_html() + shown._repr_html_()
        assert "&lt;script&gt;" in shown.to_html()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "d"}, "Unknown label 'd'"),
        ({"label": "a", "against": "a"}, "same class"),
        ({"prompt": "x"}, "does not apply"),
        ({"inputs": ["soup", None]}, "Row 1 of `inputs`"),
        ({"inputs": "a" * 1_000_001}, "limit of 1,000,000"),
        ({"intervene": [{}, {}]}, "lists 2 rows"),
    ],
)
def test_a_bad_request_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        cbt.explain(classifier(), **({"inputs": "soup"} | arguments))


def test_an_adapter_is_explained_only_if_it_holds_the_bottleneck_whole():
    lora = {"target_modules": "all-linear", "init_lora_weights": False}
    model = get_peft_model(tiny.scrambled(tiny.classifier()), LoraConfig(**lora, modules_to_save=["cb_bottleneck"]))
    logit = model(**tiny.batch(model, ["soup"])).logits.max().item()
    assert total(cbt.explain(model, "soup").to_dict()) == pytest.approx(logit, abs=1e-4)
    lossy = get_peft_model(tiny.classifier(), LoraConfig(**lora))
    for call in (lambda: cbt.explain(lossy, "soup"), lambda: lossy.remove_concepts("sky")):
        with pytest.raises(ValueError, match="modules_to_save"):
            call()

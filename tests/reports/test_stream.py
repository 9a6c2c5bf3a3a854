"""`cbt.stream`, and detection in the forward pass."""

import threading
from itertools import chain

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import cb_transformers as cbt

from .. import tiny
from .. import tiny_tokenizers as real


@pytest.fixture(scope="module")
def model():
    return tiny.scrambled(tiny.language_model())


@pytest.mark.parametrize(
    "settings", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"do_sample": True}]
)
def test_a_stream_is_generates_text_with_the_reading_at_each_piece(model, settings):
    settings = settings | {"intervene": "sky", "max_new_tokens": 6, "suppress_tokens": [0, 1, 2]}
    torch.manual_seed(0)
    ids = model.generate(**tiny.batch(model, ["the ball"]), **settings)
    torch.manual_seed(0)
    steps = list(cbt.stream(model, "the ball", **settings))
    assert "the ball" + "".join(step.text for step in steps) == model.processing_class.decode(ids[0, 1:])
    assert list(steps[0].concepts) == tiny.CONCEPTS
    read = torch.tensor([list(step.concepts.values()) for step in steps])
    assert_close(read, model(ids).predicted_concepts[0, 3:])


def test_a_character_of_several_tokens_comes_whole():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    stock = tiny.backbone("gpt2", AutoModelForCausalLM, vocab_size=len(tokenizer), bos_token_id=50256)
    script = tokenizer("🙂!")["input_ids"]
    steps = cbt.stream(
        cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS, processing_class=tokenizer),
        max_new_tokens=len(script),
        prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - 1]],
    )
    assert [(step.text, step.token_ids) for step in steps] == [("🙂", script[:-1]), ("!", script[-1:])]


@pytest.mark.parametrize(
    ("kind", "text", "pieces"),
    [
        ("llama", "汤汤 a", ["汤", "汤", " ", "a"]),
        ("byt5", "汤 a", ["汤", " ", "a"]),
        ("phobert", "ab c", ["ab", " c"]),
    ],
)
def test_any_tokenizer_streams_whole_pieces(kind, text, pieces):
    model = real.language_model(real.TOKENIZERS[kind]())
    script = model.processing_class(text, add_special_tokens=False)["input_ids"]
    steps = cbt.stream(
        model, max_new_tokens=len(script), prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids) - 1]]
    )
    texts, tokens = zip(*((step.text, step.token_ids) for step in steps), strict=True)
    assert (list(texts), list(chain(*tokens))) == (pieces, script)


def test_a_stream_that_ends_within_a_character_says_so():
    model = real.language_model(real.byte_level())
    first = model.processing_class("汤", add_special_tokens=False)["input_ids"][:1]
    [step] = cbt.stream(model, max_new_tokens=1, prefix_allowed_tokens_fn=lambda *_: first)
    assert (step.text, step.token_ids) == ("\ufffd", first)


@pytest.mark.parametrize("prompt", ["caf\udce9", [{"role": "user", "content": "caf\udce9"}]])
def test_a_prompt_that_is_not_utf8_is_named(prompt):
    with pytest.raises(ValueError, match=r"not UTF-8: it has '\\udce9'"):
        cbt.stream(tiny.chat_model(), prompt)


def test_leaving_the_loop_leaves_no_thread_and_no_hook(model):
    before = threading.active_count()
    steps = cbt.stream(model, "soup", max_new_tokens=50, suppress_tokens=[0, 1, 2])
    next(steps)
    steps.close()
    assert (threading.active_count(), len(model.model._forward_hooks)) == (before, 0)


def test_a_stream_stops_at_the_models_last_position():
    steps = cbt.stream(tiny.language_model("gpt2"), "soup " * 60, max_new_tokens=50, suppress_tokens=[0, 1, 2])
    assert len(list(steps)) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_beams": 2}, "num_beams"), ({"intervene": "skye"}, "'sky'"), ({"prompt": "a " * 70}, "at most 64")],
)
def test_what_cannot_stream_is_refused_at_the_call(model, settings, message):
    with pytest.raises(ValueError, match=message):
        cbt.stream(model, **settings)


def test_an_error_in_generate_reaches_the_caller(model):
    with pytest.raises(ValueError, match="nonsense"):
        list(cbt.stream(model, "soup", nonsense=1))


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_texts_score_weights_later_tokens_more_and_ignores_padding(exclusive):
    model = tiny.scrambled(tiny.language_model(exclusive=exclusive))
    alone = model(**tiny.batch(model, ["rain of"]))
    pooled = (alone.concept_logits[0] * torch.tensor([[1], [2], [3]])).sum(0) / 6
    assert_close(alone.text_concepts[0], pooled.softmax(0) if exclusive else pooled.sigmoid())
    for side in ("left", "right"):
        batch = tiny.batch(model, ["rain of", tiny.TEXTS[0]], padding_side=side)
        assert_close(model(**batch, intervene="food").text_concepts[0], alone.text_concepts[0])


def test_off_pushes_against_a_concept_as_far_as_it_is_read():
    model = tiny.scrambled(tiny.language_model(exclusive=False))
    model.bottleneck.off_strength.copy_(torch.tensor([2.0, 5.0, 3.0]))
    out = model(**tiny.batch(model), intervene={"food": "off", "sky": "on"})
    assert_close(out.concepts[..., 1], -5 * out.predicted_concepts[..., 1])
    assert torch.equal(out.concepts[..., 0], out.predicted_concepts[..., 0])
    assert (out.concepts[..., 2] >= 1).all()

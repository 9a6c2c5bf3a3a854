"""`intervene=` in `generate`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GenerationConfig, TextIteratorStreamer, pipeline

from .. import tiny
from .test_batching import recipes, steerable

NEW = 6
ROWS = [{"sport": "on"}, None, {"sky": 4.0, "food": -2}]
families = pytest.mark.parametrize("family", tiny.DECODERS)


@functools.cache
def shared(family="llama", recipe="default"):
    model = steerable(family, recipe=recipe)
    model.generation_config.eos_token_id = None
    return model


def generate(model, texts=tiny.TEXTS, **kwargs):
    return model.generate(**tiny.batch(model, texts), max_new_tokens=NEW, **kwargs)[:, -NEW:]


@families
@recipes
def test_greedy_decoding_follows_the_steered_forward_pass(family, recipe):
    model = shared(family, recipe)
    ids, intervene = tiny.batch(model, ["the ball"])["input_ids"], {"sky": "on", "food": -20}
    for _ in range(NEW):
        ids = torch.cat([ids, model(ids, intervene=intervene).logits[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(generate(model, ["the ball"], intervene=intervene), ids[:, -NEW:])
    assert not torch.equal(generate(model, ["the ball"]), ids[:, -NEW:])


@families
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
    ids=str,
)
@recipes
def test_each_left_padded_row_gets_what_it_would_get_alone(family, settings, recipe):
    model = shared(family, recipe)
    together = generate(model, intervene=ROWS, **settings)
    beams = {name: value for name, value in settings.items() if name.startswith("num_")}
    alone = [generate(model, [text], intervene=row, **beams) for text, row in zip(tiny.TEXTS, ROWS, strict=True)]
    assert not torch.equal(together, generate(model, intervene=ROWS[::-1], **settings))
    assert torch.equal(together, torch.cat(alone))


@families
def test_each_sample_is_drawn_from_its_own_rows_steered_logits(family):
    model = shared(family)
    settings = {"do_sample": True, "num_return_sequences": 2, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**tiny.batch(model), intervene=ROWS, max_new_tokens=NEW, **settings)
    assert not torch.equal(out.sequences[::2], out.sequences[1::2])
    for index, sequence in enumerate(out.sequences):
        prompt = tiny.batch(model, [tiny.TEXTS[index // 2]])["input_ids"]
        alone = model(torch.cat([prompt, sequence[None, -NEW:-1]], dim=1), intervene=ROWS[index // 2]).logits[0, -NEW:]
        assert_close(torch.stack(out.logits)[:, index], alone, atol=1e-4, rtol=1e-4)


def test_a_tensor_of_one_row_serves_a_batch_of_beams():
    values = torch.tensor([[torch.nan, 4.0, torch.nan]])
    assert torch.equal(
        generate(shared(), intervene=values, num_beams=2), generate(shared(), intervene={"food": 4}, num_beams=2)
    )


def test_every_way_to_give_the_prompt_is_steered_alike():
    model = shared()
    ids, mask = (tiny.batch(model)[name] for name in ("input_ids", "attention_mask"))
    settings = {"attention_mask": mask, "intervene": ROWS, "max_new_tokens": NEW}
    expected = generate(model, intervene=ROWS)
    assert torch.equal(model.generate(ids, **settings)[:, -NEW:], expected)
    assert torch.equal(model.generate(inputs_embeds=model.get_input_embeddings()(ids), **settings), expected)


def test_no_prompt_is_the_empty_prompt_once_per_row():
    model = shared()
    assert torch.equal(
        model.generate(intervene=ROWS, max_new_tokens=NEW)[:, 1:], generate(model, [""] * 3, intervene=ROWS)
    )
    assert torch.equal(
        model.generate(intervene="sky", max_new_tokens=NEW)[:, 1:], generate(model, [""], intervene="sky")
    )


def test_a_streamer_receives_the_steered_text():
    model = shared()
    streamer = TextIteratorStreamer(model.processing_class, skip_prompt=True, timeout=30)
    with ThreadPoolExecutor() as pool:
        pool.submit(generate, model, ["soup"], intervene="sky", streamer=streamer)
        streamed = "".join(streamer)
    steered, plain = (
        model.processing_class.decode(generate(model, ["soup"], intervene=each)[0]) for each in ("sky", None)
    )
    assert streamed == steered != plain


@recipes
def test_threads_with_different_interventions_get_their_serial_results(recipe):
    def steer(name):
        return generate(shared("qwen3", recipe), intervene=name).tolist()

    serial = [steer(name) for name in tiny.CONCEPTS]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(steer, tiny.CONCEPTS * 3)) == serial * 3
    assert serial[0] != serial[1] != serial[2]


def test_assisted_decoding_gives_the_same_steered_text():
    expected = generate(shared(), ["the ball the ball"], intervene="sky")
    for helper in ({"assistant_model": shared("gpt2")}, {"prompt_lookup_num_tokens": 2}):
        assert torch.equal(generate(shared(), ["the ball the ball"], intervene="sky", **helper), expected)


def test_the_stock_pipeline_passes_the_intervention():
    model = shared()
    writer = pipeline("text-generation", model=model, tokenizer=model.processing_class)
    settings = {"do_sample": False, "max_new_tokens": NEW, "return_tensors": True}
    ids = writer("soup", intervene="sky", **settings)[0]["generated_token_ids"]
    assert (
        ids[-NEW:] == generate(model, ["soup"], intervene="sky")[0].tolist() != generate(model, ["soup"])[0].tolist()
    )


def test_whatever_cannot_honor_an_intervention_says_so():
    model = shared()
    with pytest.raises(ValueError, match="generation config cannot hold"):
        generate(model, generation_config=GenerationConfig(intervene="sky"))
    with pytest.raises(ValueError, match="same concepts"):
        generate(model, ["soup"], intervene="sky", assistant_model=tiny.backbone("gpt2", AutoModelForCausalLM))
    with pytest.raises(ValueError, match="call `generate_batch`"):
        generate(model, intervene="sky", cache_implementation="paged")

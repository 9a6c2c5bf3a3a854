"""`intervene=` on continuous batching, and `stop_on`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig

from .. import tiny

PROMPTS = [[2, 9, 10, 3, 4, 12, 13, 14, 5, last] for last in (15, 16, 21)] + [[2], [2, 22]]
RULES = [{"sport": "on"}, None, {"sky": 4.0, "food": -2}, {"food": "off"}, {"sky": "on"}]
NEW = 12
recipes = pytest.mark.parametrize("recipe", ["default", "frozen"])


@torch.no_grad()
def steerable(family="llama", **kwargs):
    """Steering is weak enough that the prompt matters too."""
    model = tiny.scrambled(tiny.language_model(family, **kwargs)).eval()
    if hasattr(model.bottleneck, "up"):
        model.bottleneck.up.weight.mul_(0.3)
        model.bottleneck.up.bias.zero_()
    if hasattr(model.bottleneck, "push_bias"):
        model.bottleneck.push_bias.mul_(15 if family == "gemma2" else 5)  # Gemma scales its states up
    return model


def alone(model, prompt, new=NEW, **kwargs):
    ids = torch.tensor([prompt])
    out = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **kwargs)
    return out[0, len(prompt) :].tolist()


def batched(model, intervene, config=None, **kwargs):
    settings = {"continuous_batching_config": ContinuousBatchingConfig(**config or {}), "max_new_tokens": NEW}
    results = model.generate_batch(PROMPTS, intervene=intervene, **settings, **kwargs)
    return [each.generated_tokens for each in results.values()]


@pytest.mark.parametrize("family", tiny.DECODERS)
@recipes
def test_each_request_of_a_batch_equals_its_own_generate(family, recipe):
    model = steerable(family, recipe=recipe)
    expected = [alone(model, prompt, intervene=rule) for prompt, rule in zip(PROMPTS, RULES, strict=True)]
    assert expected[0] != alone(model, PROMPTS[0])
    assert batched(model, RULES) == expected


@pytest.mark.parametrize("kind", ["published", "adapter", "crowded"])
def test_so_it_does_in_the_other_recipe_under_an_adapter_and_with_shared_prefixes_in_a_full_cache(kind):
    model = steerable(recipe="published" if kind == "published" else "default")
    if kind == "adapter":
        lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["cb_bottleneck"], init_lora_weights=False)
        model = get_peft_model(model, lora).eval()
    config = {"page_size": 4, "num_blocks": 8, "max_batch_tokens": 6} if kind == "crowded" else None
    assert batched(model, RULES, config) == [alone(model, p, intervene=r) for p, r in zip(PROMPTS, RULES, strict=True)]


@pytest.mark.parametrize("pages", [8, 64])
def test_a_push_among_the_layers_reaches_a_prompt_read_in_parts_and_no_request_that_opens_alike(pages):
    model, config = steerable(recipe="frozen"), {"page_size": 4, "num_blocks": pages, "max_batch_tokens": 6}
    assert batched(model, RULES, config) == [alone(model, p, intervene=r) for p, r in zip(PROMPTS, RULES, strict=True)]


def test_a_kept_manager_takes_one_intervention_for_all_and_then_none():
    model = steerable()
    for rule in ("sky", None):
        assert batched(model, rule, persistent_manager=True) == [
            alone(model, each, intervene=rule) for each in PROMPTS
        ]
    model.destroy_cached_continuous_batching_manager()
    with pytest.raises(ValueError, match="lists 2 rows, but the batch has 5"):
        batched(model, [None, None])


def test_a_manager_steers_a_request_beside_the_stock_processors():
    model, config = steerable(), GenerationConfig(do_sample=True, top_k=1, temperature=0.5, eos_token_id=tiny.END)
    with model.continuous_batching_context_manager(
        config, continuous_batching_config=ContinuousBatchingConfig(per_request_processors=True)
    ) as manager:
        manager.add_request(PROMPTS[0], max_new_tokens=NEW, intervene="sport", temperature=2.0)
        result = manager.get_result(timeout=60)
    assert result.generated_tokens == alone(model, PROMPTS[0], intervene="sport")


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_row_ends_at_the_first_new_token_whose_reading_passes_and_the_others_go_on(as_dict):
    model = steerable()
    batch, settings = tiny.batch(model), {"max_new_tokens": NEW, "min_new_tokens": NEW, "intervene": "food"}
    free, start = model.generate(**batch, **settings), batch["input_ids"].shape[1]
    mask = torch.cat([batch["attention_mask"], torch.ones_like(free[:, start:])], dim=1)
    readings = model(free, attention_mask=mask).predicted_concepts[:, start:-1, 2]
    limit = readings.amax(1).sort().values[:2].mean().item()

    out = model.generate(**batch, **settings, stop_on={"sky": limit}, return_dict_in_generate=as_dict)
    passes = readings > limit
    assert out.stopped_on == ["sky" if each else None for each in passes.any(1)]
    assert set(out.stopped_on) == {"sky", None}
    for row, tokens in enumerate((out.sequences if as_dict else out).tolist()):
        end = start + 1 + passes[row].int().argmax() if passes[row].any() else len(tokens)
        assert tokens[:end] == free[row, :end].tolist()
        assert tokens[end : end + 1] in ([tiny.END], [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_on": {"skye": 0.5}}, "closest names are 'sky'"),
        ({"stop_on": {"sky": 80}}, "below 1"),
        ({"stop_on": {"food": 0.5}}, "was removed"),
        ({"stop_on": {"sky": 0.5}, "num_beams": 2}, "num_beams"),
    ],
)
def test_a_stop_that_could_not_work_is_refused(settings, message):
    (model := steerable()).remove_concepts("food")
    with pytest.raises(ValueError, match=message):
        alone(model, [2], **settings)

"""What must not change a row's result: padding, its neighbours, other threads, a save, a stream, a number format."""

import copy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

import cb_transformers as cbt
from cb_transformers.data.tokens import encode_texts
from cb_transformers.modeling import losses

from .. import tiny
from .. import tiny_vision as vision
from ..reports.test_explain import texts, total

kinds = pytest.mark.parametrize("kind", tiny.KINDS)
interventions = st.dictionaries(st.sampled_from(tiny.CONCEPTS), st.sampled_from(["on", "off", 0.5, -2]))


@cache
def shared(kind):
    return tiny.scrambled(tiny.KINDS[kind][0]())


@kinds
@given(
    st.lists(st.tuples(texts, interventions), min_size=1, max_size=4), st.sampled_from(["left", "right"]), st.data()
)
def test_a_row_gets_what_it_would_alone_in_any_order_and_padding(kind, rows, side, data):
    model, rows = shared(kind), data.draw(st.permutations(rows))
    batch = tiny.batch(model, [text for text, _ in rows], padding_side=side, pad_to_multiple_of=8)
    together = model(**batch, intervene=[each for _, each in rows]).logits
    for logits, mask, (text, intervene) in zip(together, batch["attention_mask"], rows, strict=True):
        alone = model(**tiny.batch(model, [text]), intervene=intervene).logits[0]
        assert_close(logits[mask > 0] if logits.ndim == 2 else logits, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model, vision.classifier])
@settings(max_examples=4)
@given(st.integers(0, 100), st.sets(st.integers(0, 2), max_size=2))
def test_saving_changes_nothing(build, seed, removed):
    model = tiny.scrambled(build())
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)))
    model.remove_concepts([model.config.concept_names[index] for index in removed])
    batch = (vision if build is vision.classifier else tiny).batch(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = AutoModel.from_pretrained(folder)
        assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert_close(loaded(**batch).logits, model(**batch).logits)


def test_threads_that_share_a_model_each_get_their_serial_result():
    writer, classifier, viewer = shared("language_model"), shared("classifier"), tiny.scrambled(vision.classifier())
    viewer.config.concept_names[:3] = tiny.CONCEPTS
    greedy = {"max_new_tokens": 8, "suppress_tokens": [0, 1, 2]}
    prompts = tiny.batch(writer)  # a stock tokenizer cannot pad in one thread and not in another

    def work(intervene):
        return (
            writer.generate(**prompts, intervene=intervene, **greedy).tolist(),
            [step.token_ids for step in cbt.stream(writer, "the", intervene=intervene, **greedy)],
            [round(each.logit, 3) for each in cbt.explain(classifier, tiny.TEXTS, intervene=intervene)],
            viewer(**vision.batch(viewer), intervene=intervene).logits.round(decimals=3).tolist(),
        )

    requests = [None, *({name: value} for name in tiny.CONCEPTS for value in (9, -9))] * 3
    serial = list(map(work, requests))
    assert all(len({repr(result[part]) for result in serial}) > 2 for part in range(4))
    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(work, requests)) == serial


def test_threads_that_share_a_tokenizer_each_cut_at_their_own_length():
    tokenizer, lengths, interval = tiny.tokenizer(), [4, 5, 6, 7] * 500, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda length: encode_texts(tokenizer, ["soup " * 20], length), lengths))
    finally:
        sys.setswitchinterval(interval)
    assert [(len(ids), cut) for [ids], [cut] in found] == [(length, True) for length in lengths]


@pytest.mark.parametrize("kind", [*tiny.KINDS, "images"])
def test_a_stream_trains_as_its_rows_would(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("cb_transformers.trainer.streams.PREPARED_AT_ONCE", 20)
    build, make_data = tiny.KINDS.get(kind, (vision.classifier, vision.image_data))
    states = []
    for data in (make_data(48), make_data(48).to_iterable_dataset()):
        order = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 16, "num_train_epochs": 1}
        trainer = cbt.CBTrainer(build(), tiny.arguments(tmp_path, max_steps=3, **order), None, data, data)
        trainer.train()
        states.append(trainer.model.state_dict())
    assert_close(states[1], states[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("count", [None, 40])
def test_skipping_the_logits_changes_neither_the_loss_nor_a_gradient(family, count, monkeypatch):
    monkeypatch.setattr(losses, "CPU_LOGITS", 3 * len(tiny.VOCABULARY))
    model = tiny.scrambled(tiny.language_model(family))
    batch = tiny.batch(model, padding_side="right")
    batch["labels"], found = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), []
    for skip in (False, True):
        out = (twin := copy.deepcopy(model))(**batch, skip_logits=skip, num_items_in_batch=count)
        assert (out.logits is None) == skip
        (3 * out.loss).backward()
        found.append([out.loss, *(weight.grad for weight in twin.parameters() if weight.grad is not None)])
    assert_close(found[1], found[0], atol=1e-5, rtol=1e-4)


FORMATS = {
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "8-bit": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"},
    "4-bit": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Wide enough for 4 bits."""
    root, wide = tmp_path_factory.mktemp("formats"), {"hidden_size": 64, "intermediate_size": 64}
    build = cbt.CBLLMForSequenceClassification.from_backbone
    for kind, model in {
        "classifier": build(tiny.backbone("bert", **wide), tiny.CONCEPTS, tiny.LABELS),
        "language_model": cbt.CBLLMForCausalLM.from_backbone(
            tiny.backbone("llama", AutoModelForCausalLM, **wide), tiny.CONCEPTS
        ),
    }.items():
        args = tiny.arguments(root / kind, learning_rate=3e-3, num_train_epochs=2 if kind == "classifier" else 5)
        trainer = cbt.CBTrainer(model, args, None, tiny.KINDS[kind][1](320), processing_class=tiny.tokenizer())
        trainer.train()
        trainer.save_model()
    return root


@pytest.mark.parametrize("name", FORMATS)
def test_steering_and_explanations_hold_in_every_number_format(name, trained):
    classifier, writer = (AutoModel.from_pretrained(trained / kind, **FORMATS[name]) for kind in tiny.KINDS)
    for model in (classifier, writer):
        assert {tensor.dtype for tensor in model.bottleneck.state_dict().values()} == {torch.float32}
        assert any(weight.dtype != torch.float32 for weight in model.base_model.backbone.parameters())
    explanation = cbt.explain(classifier, "soup the cake bread")
    assert (explanation.label, explanation.concepts[0].words[0].text in tiny.WORDS["food"]) == ("indoors", True)
    logit = classifier(**tiny.batch(classifier, ["soup the cake bread"])).logits.max().item()
    assert total(explanation.to_dict()) == pytest.approx(logit, abs=1e-2)
    for topic, words in tiny.WORDS.items():
        [step] = cbt.stream(writer, intervene=topic, max_new_tokens=1)
        assert step.text.strip() in words
        assert cbt.explain(writer, step.text, intervene=topic).tokens[0].pushes[topic] > 0


@kinds
@pytest.mark.parametrize("name", ["8-bit", "4-bit", "bfloat16"])
def test_lora_trains_on_a_smaller_format_and_the_save_keeps_it(kind, name, trained, tmp_path):
    model, data = AutoModel.from_pretrained(trained / kind, **FORMATS[name]), tiny.KINDS[kind][1]()
    model.remove_concepts("sky")
    trainer = cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=3), None, data, peft_config=LoraConfig())
    trainer.train()
    trainer.save_model()
    assert any(weight.any() for key, weight in model.named_parameters() if "lora_B" in key)
    loaded, batch = AutoModel.from_pretrained(tmp_path), tiny.batch(model, padding_side="right")
    assert loaded.removed_concepts == ["sky"]
    assert_close(loaded(**batch).logits.float(), model.eval()(**batch).logits.float(), atol=0.25, rtol=0.02)


@pytest.mark.parametrize("nested", [False, True])
@torch.no_grad()
def test_a_4_bit_backbone_that_has_already_run_keeps_its_logits_through_a_save(nested, tmp_path):
    """bitsandbytes repacks the weights of a model that runs, on a CPU with AVX-512 bfloat16."""
    wide = tiny.backbone("llama", AutoModelForCausalLM, hidden_size=128, intermediate_size=128)
    for weight in wide.parameters():
        weight *= 5 * torch.rand_like(weight[..., :1])  # so that the blocks' scales differ
    wide.save_pretrained(tmp_path / "stock")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=nested)
    stock = AutoModelForCausalLM.from_pretrained(
        tmp_path / "stock", quantization_config=quantization, device_map="cpu"
    )
    expected = stock(ids := torch.tensor([[3, 4, 5, 6]])).logits
    model = cbt.CBLLMForCausalLM.from_backbone(stock, tiny.CONCEPTS)
    for name in ("first", "second"):
        assert_close(model(ids).logits, expected, atol=0.03 * expected.abs().max(), rtol=0)
        model.save_pretrained(tmp_path / name)
        model = AutoModel.from_pretrained(tmp_path / name)
    assert_close(model(ids).logits, expected, atol=0.03 * expected.abs().max(), rtol=0)


@kinds
def test_a_model_spread_over_memory_and_disk_gives_the_same(kind, trained, tmp_path):
    whole = AutoModel.from_pretrained(trained / kind)
    spread = AutoModel.from_pretrained(
        trained / kind, device_map="auto", max_memory={"cpu": "120KB"}, offload_folder=tmp_path
    )
    assert list(spread.hf_device_map.values())[-1] == "disk"  # where the bottleneck would be
    assert any(weight.is_meta for weight in spread.parameters())
    batch = tiny.batch(whole)
    assert_close(spread(**batch, intervene="sky").logits, whole(**batch, intervene="sky").logits)
    assert str(cbt.explain(spread, "the soup")) == str(cbt.explain(whole, "the soup"))


@pytest.mark.parametrize("name", [*FORMATS, "disk"])
def test_an_image_classifier_reads_alike_in_every_number_format_and_from_disk(name, tmp_path):
    whole = vision.classifier("clip", recipe="published")
    tiny.scrambled(whole).bottleneck.similarity_scale.fill_(1)
    whole.save_pretrained(tmp_path)
    on_disk = {"device_map": "auto", "max_memory": {"cpu": "40KB"}, "offload_folder": tmp_path}
    model, image = AutoModel.from_pretrained(tmp_path, **FORMATS.get(name, on_disk)), vision.image("sea")
    assert any(weight.dtype != torch.float32 or weight.is_meta for weight in model.parameters())
    assert {tensor.dtype for tensor in model.bottleneck.state_dict().values()} == {torch.float32}
    found, expected = (cbt.explain(each, image, label="sea", intervene={"red skin": 5}) for each in (model, whole))
    assert total(found.to_dict()) == pytest.approx(expected.logit, abs=0.2)
    assert_close(*(cbt.embed_pictures(each, vision.image_data(2)) for each in (model, whole)), atol=0.25, rtol=0)

"""A model claims only what was trained and measured."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

import cb_transformers as cbt
from cb_transformers.tasks import task_class

from .. import tiny
from .. import tiny_vision as vision

KINDS = tiny.KINDS | {"images": (vision.classifier, vision.image_data)}


def trained(kind, folder, lora=None, **settings):
    build, data = KINDS[kind]
    trainer = cbt.CBTrainer(
        build(), tiny.arguments(folder, max_steps=2, **settings), None, data(), data(12), peft_config=lora
    )
    assert not trainer.model.config.concepts_supervised
    trainer.train()
    return trainer


def card(model, folder):
    model.save_pretrained(folder)
    return (folder / "README.md").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_the_stock_trainer_ends_the_claim_though_it_is_given_concept_labels(kind, tmp_path):
    ours = trained(kind, tmp_path)
    model = ours.model
    model.train()(**next(iter(ours.get_train_dataloader())))  # a forward pass trains nothing
    assert model.config.concepts_supervised
    assert "may mean nothing" not in card(model, tmp_path)

    args = TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no")
    Trainer(model, args, ours.data_collator, ours.train_dataset).train()
    assert "may mean nothing" in card(model, tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert not loaded.config.concepts_supervised
    assert "nothing" in str(cbt.explain_model(loaded))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_loop_of_your_own_earns_the_claim_by_using_the_concept_term(kind, tmp_path):
    build, data = KINDS[kind]
    model = build().train()
    batch = next(iter(cbt.CBTrainer(model, tiny.arguments(tmp_path), None, data()).get_train_dataloader()))
    for uses_term in (True, False, True):
        out = model(**batch)
        (out.loss + out.loss_terms["concept"] if uses_term else out.loss).backward()
        assert model.config.concepts_supervised is uses_term
    if kind == "classifier":
        torch.compile(model, backend="eager", fullgraph=True)(
            batch["input_ids"], labels=batch["labels"]
        ).loss.backward()
        assert not model.config.concepts_supervised


def test_training_the_head_alone_keeps_the_claim():
    model = tiny.classifier(concepts_supervised=True).train().requires_grad_(False)
    model.bottleneck.head.requires_grad_()
    model(**tiny.batch(model), labels=torch.tensor([0, 1, 0])).loss.backward()
    assert model.config.concepts_supervised


@pytest.mark.parametrize("way", ["full", "merged", "adapter"])
def test_figures_survive_saves_and_lapse_with_one_weight_of_the_backbone(way, tmp_path):
    lora = None if way == "full" else LoraConfig()
    trained("classifier", tmp_path / "a", lora, save_adapter=way == "adapter").save_model()
    model = AutoModel.from_pretrained(tmp_path / "a")
    assert "| accuracy |" in card(model, tmp_path / "b")
    weights = [
        weight for name, weight in model.backbone.named_parameters() if ("lora_B" in name) == (way == "adapter")
    ]
    weights[0].data[3, 1] += 1e-3
    assert "| accuracy |" not in card(model, tmp_path / "b")
    assert AutoModel.from_pretrained(tmp_path / "b").current_figures() is None


def test_an_edited_card_keeps_its_words_and_not_the_figures_of_other_weights(tmp_path):
    trainer = trained("classifier", tmp_path)
    trainer.model.record_figures({"consistency": {"value": 0.5}}, "an audit")
    edited = card(trainer.model, tmp_path).replace("## Limits", "Measured on a Monday.\n\n## Limits")
    (tmp_path / "README.md").write_text(edited)
    assert card(trainer.model, tmp_path) == edited
    now = card(tiny.classifier(), tmp_path)
    assert "the next save lists some.\n\nMeasured on a Monday." in now
    assert not any(claim in now for claim in ("| accuracy |", "| consistency |", "They were labeled by"))


def test_an_evaluation_leaves_the_audits_warnings(tmp_path):
    trainer = trained("classifier", tmp_path)
    swapped = tiny.class_data(96).rename_columns({"sky": "sport", "sport": "sky"})
    report = cbt.audit(trainer.model, swapped, scorer=None)
    assert report.flags
    trainer.evaluate()
    text = card(trainer.model, tmp_path)
    assert text.count("**Warning.**") == len(report.flags)
    assert "From 12 validation rows." in text
    assert "From an audit on 96 rows." in text


def sizes(width, layers, inner, **others):
    return {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner} | others


@pytest.mark.parametrize(
    ("family", "size", "full", "lora"),
    [
        pytest.param("bert", sizes(384, 6, 1536), 1e-4, 1e-3, id="MiniLM"),
        pytest.param("roberta", sizes(768, 12, 3072), 2e-5, 2e-4, id="base"),
        pytest.param("roberta", sizes(1024, 24, 4096, num_attention_heads=16), 1e-5, 1e-4, id="large"),
        pytest.param(
            "llama", sizes(576, 30, 1536, num_attention_heads=9, num_key_value_heads=3), 1e-4, 1e-3, id="135M"
        ),
        pytest.param("llama", sizes(2048, 16, 8192, num_key_value_heads=8), 4e-5, 4e-4, id="1B"),
        pytest.param("llama", {}, 2e-5, 2e-4, id="7B"),
    ],
)
def test_the_learning_rate_suits_the_backbones_size(family, size, full, lora):
    config = cbt.CBLLMCausalLMConfig if family == "llama" else cbt.CBLLMSequenceClassificationConfig
    with torch.device("meta"):
        model = AutoModel.from_config(
            config(text_config=AutoConfig.for_model(family, **size), concept_names=["a", "b"])
        )
    recipe = task_class(model.config).recipes["default"]
    assert [
        recipe.schedule(model, 1, cbt.CBTrainingArguments, uses_peft)["learning_rate"] for uses_peft in (False, True)
    ] == [full, lora]


def test_the_trainer_takes_that_rate_unless_it_is_given_one(tmp_path, monkeypatch):
    monkeypatch.setattr("cb_transformers.tasks.generation.LanguageRecipe.learning_rate_curve", (1, 1))
    model = cbt.CBLLMForCausalLM.from_backbone(
        tiny.backbone("llama", AutoModelForCausalLM), tiny.CONCEPTS, processing_class=tiny.tokenizer()
    )
    rates = [
        cbt.CBTrainer(model, tiny.arguments(tmp_path, learning_rate=rate)).args.learning_rate for rate in (None, 0.5)
    ]
    assert rates == [1e-5, 0.5]

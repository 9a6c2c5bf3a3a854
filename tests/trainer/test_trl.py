"""TRL's trainers train the language model, and it steers afterwards."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import cb_transformers as cbt

from .. import tiny

QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}


@pytest.fixture(scope="module")
def steerable(pretrained, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("steerable"), cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS)
    cbt.CBTrainer(model, tiny.arguments(folder), train_dataset=tiny.topic_data(320)).train()
    model.save_pretrained(folder)
    return folder


def next_word(model, **kwargs):
    return model.eval()(**tiny.batch(model, ["the"]), **kwargs).logits[0, -1].softmax(-1)


def mass(model, words, **kwargs):
    return next_word(model, **kwargs)[[tiny.VOCABULARY.index(word) for word in words]].sum().item()


def likes_soup(completions, **_):
    return [float("soup" in text) for text in completions]


METHODS = {
    "sft": (SFTTrainer, SFTConfig, {"prompt": "the", "completion": " soup"}, {}, {}),
    "dpo": (DPOTrainer, DPOConfig, {"prompt": "the", "chosen": " soup", "rejected": " rain"}, {}, {}),
    "grpo": (
        GRPOTrainer,
        GRPOConfig,
        {"prompt": "the"},
        {"num_generations": 32, "max_completion_length": 1},
        {"reward_funcs": likes_soup},
    ),
}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", METHODS)
def test_a_trl_trainer_teaches_a_word_ends_the_claim_and_leaves_the_steering(method, lora, steerable, tmp_path):
    trainer_class, config_class, row, settings, extras = METHODS[method]
    model = AutoModel.from_pretrained(steerable)
    before = mass(model, ["soup"])
    assert model.config.concepts_supervised
    args = config_class(
        str(tmp_path), max_steps=4, learning_rate=1e-3, per_device_train_batch_size=32, **QUIET, **settings
    )
    adapter = (
        LoraConfig(target_modules="all-linear", modules_to_save=["cb_bottleneck"], lora_alpha=32) if lora else None
    )
    data, tokenizer = Dataset.from_list([row] * 32), model.processing_class
    trainer = trainer_class(
        model, args=args, train_dataset=data, processing_class=tokenizer, peft_config=adapter, **extras
    )
    trainer.train()
    trainer.save_model()

    loaded = AutoModel.from_pretrained(tmp_path)
    assert not model.config.concepts_supervised
    assert not loaded.config.concepts_supervised
    torch.testing.assert_close(next_word(loaded), next_word(trainer.model), atol=1e-4, rtol=0)
    assert mass(loaded, ["soup"]) > 1.05 * before
    for topic, words in tiny.WORDS.items():
        assert mass(loaded, words, intervene=topic) > 0.5


def test_our_trainer_is_sft_with_the_concept_losses(tmp_path):
    rows = [
        {"prompt": "the ball", "completion": f" {words[0]} a", "label": name} for name, words in tiny.WORDS.items()
    ]
    data, model = Dataset.from_list(rows), tiny.scrambled(tiny.language_model())
    args = SFTConfig(str(tmp_path), **QUIET)
    theirs = SFTTrainer(model, args, train_dataset=data, eval_dataset=data, processing_class=model.processing_class)
    ours = cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=1), train_dataset=data, eval_dataset=data)
    metrics = ours.evaluate()
    assert metrics["eval_task_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    assert metrics["eval_concept_loss"] > 0
    ours.train()
    assert model.config.concepts_supervised

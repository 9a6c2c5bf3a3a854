import copy
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer, TrainerCallback, TrainingArguments

import cb_transformers as cbt

from .. import tiny

kinds = pytest.mark.parametrize("kind", tiny.KINDS)
adapters = pytest.mark.parametrize("lora", [None, LoraConfig(r=4)], ids=["full", "lora"])


def trainer_for(kind, folder, lora=None, data=None, **settings):
    build, make_data = tiny.KINDS[kind]
    args = tiny.arguments(folder, **settings)
    return cbt.CBTrainer(
        build(), args, train_dataset=data or make_data(), eval_dataset=make_data(12, seed=1), peft_config=lora
    )


def trained(*args, **kwargs):
    trainer = trainer_for(*args, **kwargs)
    trainer.train()
    return trainer


@adapters
def test_a_classifier_learns_its_classes_and_its_concepts_with_the_default_rates(lora, tmp_path):
    trained("classifier", tmp_path, lora, tiny.class_data(320)).save_model()
    model, test = AutoModel.from_pretrained(tmp_path), tiny.topic_data(60, seed=2)
    out = model(**tiny.batch(model, list(test["text"])))
    topics = torch.tensor([tiny.CONCEPTS.index(topic) for topic in test["label"]])
    assert (out.logits.argmax(-1) == (topics != 1)).float().mean() > 0.9
    assert (out.concepts.argmax(-1) == topics).float().mean() > 0.9

    flipped = model(**tiny.batch(model, ["soup bread cake"]), intervene={"food": 0, "sky": 1})
    assert model.config.id2label[flipped.logits.argmax().item()] == "outdoors"


@pytest.mark.parametrize(
    ("lora", "exclusive"),
    [
        pytest.param(LoraConfig(r=4), True, id="lora-exclusive"),
        pytest.param(None, False, id="full-independent"),
        pytest.param(LoraConfig(r=4), False, id="lora-independent", marks=pytest.mark.slow),
        pytest.param(None, True, id="full-exclusive", marks=pytest.mark.slow),
    ],
)
def test_a_language_model_learns_to_be_steered_with_the_default_rates(pretrained, lora, exclusive, tmp_path):
    model = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS, exclusive=exclusive)
    args = tiny.arguments(tmp_path, calibration_samples=16)
    trainer = cbt.CBTrainer(model, args, train_dataset=tiny.topic_data(320), peft_config=lora)
    trainer.train()
    trainer.save_model()
    model, tokenizer = AutoModel.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)

    def share(topic, intervene):
        ids = model.generate(
            **tokenizer([""] * 50, return_tensors="pt"), intervene=intervene, do_sample=True, max_new_tokens=6
        )
        words = [
            word
            for text in tokenizer.batch_decode(ids, skip_special_tokens=True)
            for word in text.split()
            if word not in tiny.FILLERS
        ]
        return sum(word in tiny.WORDS[topic] for word in words) / len(words)

    for topic in tiny.CONCEPTS:
        assert share(topic, topic) > 0.8 > 0.55 > share(topic, None)


@pytest.mark.parametrize(
    ("build", "make_data", "family"),
    [(tiny.classifier, tiny.class_data, family) for family in tiny.ENCODERS + tiny.DECODERS]
    + [(tiny.language_model, tiny.topic_data, family) for family in tiny.DECODERS],
)
def test_every_family_trains_with_lora_and_saves_a_merged_model(build, make_data, family, tmp_path):
    model = build(family)
    before = copy.deepcopy(model.base_model.backbone.state_dict())
    trainer = cbt.CBTrainer(
        model, tiny.arguments(tmp_path, max_steps=3), train_dataset=make_data(), peft_config=LoraConfig()
    )
    trainer.train()
    trainer.save_model()
    loaded = AutoModel.from_pretrained(tmp_path)

    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors", ".py", ".md"}
    assert not list(tmp_path.glob("adapter*"))
    assert loaded.bottleneck.fitted == 1
    assert_close(loaded.get_input_embeddings().weight, model.get_input_embeddings().weight)
    assert any(not torch.equal(before[name], now) for name, now in loaded.base_model.backbone.state_dict().items())
    expected = trainer.model.eval()(**tiny.batch(model), intervene="sky").logits
    assert_close(loaded(**tiny.batch(loaded), intervene="sky").logits, expected, atol=1e-3, rtol=1e-3)


@kinds
@pytest.mark.parametrize("rows", [32, 27], ids=["even", "uneven"])
def test_accumulated_gradients_give_the_update_of_one_large_batch(kind, rows, tmp_path):
    data = tiny.KINDS[kind][1](rows)
    if kind == "language_model":
        data = data.map(lambda row, index: {"label": row["label"] if index % 5 else None}, with_indices=True)

    def weights(batch_size, steps):
        # Plain, unclipped SGD, because Adam and clipping would hide a gradient of the wrong size.
        trainer = trained(
            kind, tmp_path, data=data, per_device_train_batch_size=batch_size, gradient_accumulation_steps=steps,
            num_train_epochs=1, optim="sgd", max_grad_norm=0, warmup_steps=0, learning_rate=0.05,
            bottleneck_learning_rate=0.5, elastic_net_weight=0.1, final_head_fit=False,
            eraser_fits=int(kind == "language_model"),
        )  # fmt: skip
        return dict(trainer.model.named_parameters())

    large = weights(16, 1)
    assert_close(weights(4, 4), large, atol=2e-5, rtol=1e-4)
    with pytest.raises(AssertionError):
        assert_close(weights(4, 1), large, atol=2e-5, rtol=1e-4)


@kinds
@adapters
@pytest.mark.usefixtures("short_calibration")
def test_a_resumed_run_ends_with_the_same_weights(kind, lora, tmp_path):
    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3}
    settings["calibration_samples"] = 4 * (kind == "language_model")
    whole = trained(kind, tmp_path, lora, **settings)
    resumed = trainer_for(kind, tmp_path, lora, **settings)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_batches_by_length_differ_by_epoch_and_resume_in_mid_epoch(tmp_path):
    def run(checkpoint=None):
        settings = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 11}
        trainer = trainer_for("classifier", tmp_path, data=tiny.class_data(16), num_train_epochs=2, **settings)
        batches, step = [], trainer.training_step

        def recorded(model, inputs, *args):
            batches.append(inputs["input_ids"].tolist())
            return step(model, inputs, *args)

        trainer.training_step = recorded
        trainer.train(checkpoint)
        return batches, trainer.model.state_dict()

    batches, weights = run()
    widths = [len(batch[0]) for batch in batches]
    assert all(widths[step] >= widths[step + 1] for step in range(0, 16, 2))  # two batches are sorted together
    assert batches[:8] != batches[8:]
    later_batches, resumed = run(str(tmp_path / "checkpoint-11"))
    assert later_batches == batches[11:]
    assert_close(resumed, weights)


def test_predictions_keep_the_order_of_the_rows_though_training_groups_them(tmp_path):
    trainer, data = trainer_for("classifier", tmp_path, per_device_eval_batch_size=4), tiny.class_data(30, seed=2)
    model = tiny.scrambled(trainer.model).eval()
    assert trainer.args.train_sampling_strategy == "group_by_length"
    output = trainer.predict(data)
    assert_close(torch.tensor(output.predictions), model(**tiny.batch(model, list(data["text"]))).logits)
    assert [tiny.LABELS[index] for index in output.label_ids] == list(data["label"])


@adapters
def test_the_sparse_fit_comes_after_the_best_checkpoint_is_loaded(lora, tmp_path):
    best_is_first = {"load_best_model_at_end": True, "metric_for_best_model": "task_loss", "greater_is_better": True}
    trainer = trained("classifier", tmp_path, lora, eval_strategy="epoch", save_strategy="epoch", **best_is_first)
    assert trainer.state.best_global_step == 3
    [file] = (tmp_path / "checkpoint-3").glob("*.safetensors")
    [best] = (weight for name, weight in load_file(file).items() if name.endswith("plain.weight"))
    assert_close(trainer.model.bottleneck.plain.weight, best)

    fitted = trainer.model.bottleneck.head.weight.clone()
    cbt.fit_head(trainer.model, tiny.class_data())
    assert_close(trainer.model.bottleneck.head.weight, fitted, atol=1e-2, rtol=0)


@pytest.mark.parametrize(("lora", "backbone_rate"), [(None, 1e-4), (LoraConfig(), 1e-3)])
def test_new_layers_have_learning_rates_of_their_own(lora, backbone_rate, tmp_path):
    args = tiny.arguments(tmp_path, weight_decay=0.1)
    trainer = cbt.CBTrainer(tiny.language_model(), args, peft_config=lora)
    groups = {parameter: group for group in trainer.create_optimizer().param_groups for parameter in group["params"]}
    for name, parameter in trainer.model.named_parameters():
        assert (parameter in groups) == parameter.requires_grad
        if parameter.requires_grad:
            rates = {"low_rank": 1e-4, "context": 5e-3, "cb_bottleneck": 1e-2}
            expected = next((rate for layer, rate in rates.items() if layer in name), backbone_rate)
            assert groups[parameter]["lr"] == pytest.approx(expected), name
            assert (groups[parameter]["weight_decay"] == 0) == ("bias" in name or "norm" in name), name
    assert args.learning_rate is None


def test_the_eraser_is_refitted_on_schedule_and_once_more_at_the_end(tmp_path):
    means = []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            means.append(tuple(model.bottleneck.eraser.mean.tolist()))

        on_train_end = on_step_begin

    trainer = trainer_for("language_model", tmp_path, max_steps=9, eraser_fits=4)
    trainer.add_callback(Watch)
    trainer.train()
    assert [means.index(mean) for mean in means] == [0, 0, 0, 3, 3, 3, 6, 6, 6, 9]


def test_no_eraser_fits_leave_the_eraser_off(tmp_path):
    bottleneck = trained("language_model", tmp_path, max_steps=2, eraser_fits=0).model.bottleneck
    assert bottleneck.fitted == 1
    assert not bottleneck.eraser.directions.any()


def test_about_half_of_the_rows_are_fed_their_true_concepts_in_training_only(tmp_path):
    trainer = trainer_for("language_model", tmp_path, max_steps=6)
    fed = {True: [], False: []}

    def record(model, args, kwargs, out):
        fed[model.training] += (out.concepts == kwargs["concept_labels"][:, None]).flatten(1).all(1).tolist()

    trainer.model.register_forward_hook(record, with_kwargs=True)
    trainer.train()
    trainer.evaluate()
    assert 0.35 < sum(fed[True]) / len(fed[True]) < 0.65
    assert fed[False] == [False] * 24


@kinds
def test_further_training_keeps_what_was_fitted_first(kind, tmp_path):
    trained(kind, tmp_path, max_steps=2, max_length=6).save_model()
    model = AutoModel.from_pretrained(tmp_path)
    before = copy.deepcopy(dict(model.bottleneck.named_parameters()) | {"mean": model.bottleneck.state_mean})
    no_last_fit = {"final_head_fit": False} if kind == "classifier" else {"eraser_rows": 32}
    args = tiny.arguments(tmp_path, max_steps=1, bottleneck_learning_rate=0, **no_last_fit)
    cbt.CBTrainer(model, args, train_dataset=tiny.KINDS[kind][1](seed=3)).train()
    assert_close(dict(model.bottleneck.named_parameters()) | {"mean": model.bottleneck.state_mean}, before)
    assert model.config.max_seq_length == 6


@kinds
def test_training_without_concept_labels_is_refused_unless_asked_for_and_then_recorded(kind, tmp_path):
    data = tiny.KINDS[kind][1]().select_columns(["text", "label"] if kind == "classifier" else ["text"])
    with pytest.raises(ValueError, match=r"no concept labels.*concept_loss_weight=0"):
        trainer_for(kind, tmp_path, data=data)
    trained(kind, tmp_path, data=data, concept_loss_weight=0, max_steps=2).save_model()
    assert AutoModel.from_pretrained(tmp_path).config.concepts_supervised is False


def test_a_concept_without_any_label_is_named(tmp_path):
    with pytest.raises(ValueError, match="1 of the concepts, such as 'sky'"):
        trainer_for("classifier", tmp_path, data=tiny.class_data().remove_columns("sky"))


def test_a_multi_label_classifier_trains_from_lists_of_names(tmp_path):
    data = tiny.class_data(192).map(lambda row: {"tags": ["indoors", "outdoors"] if row["label"] == "indoors" else []})
    model = tiny.classifier(problem_type="multi_label_classification")
    cbt.CBTrainer(model, tiny.arguments(tmp_path, label_column="tags"), train_dataset=data).train()
    logits = model.eval()(**tiny.batch(model, ["soup bread cake", "rain cloud wind"])).logits
    assert (logits > 0).tolist() == [[True, True], [False, False]]


def test_metrics_and_predictions_get_the_logits_alone(tmp_path):
    trainer = trainer_for("classifier", tmp_path)
    trainer.compute_metrics = lambda prediction: {
        "rows": len(prediction.predictions),
        "outdoors": prediction.label_ids.sum(),
    }
    metrics = trainer.evaluate(tiny.class_data(9).select_columns(["text", "label"]))
    assert (metrics["eval_rows"], metrics["eval_outdoors"]) == (9, 6)
    assert "eval_concept_loss" not in metrics

    predictions = trainer.predict(Dataset.from_dict({"text": tiny.TEXTS})).predictions
    assert_close(torch.tensor(predictions), trainer.model(**tiny.batch(trainer.model)).logits)


@kinds
def test_rows_that_are_already_tokenized_are_taken_as_they_are(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    assert trainer.evaluate(trainer.eval_dataset)["eval_loss"] == trainer.evaluate()["eval_loss"]


def test_a_language_models_rows_start_and_end_with_a_token_and_padding_is_not_learned(tmp_path):
    data = Dataset.from_dict({"text": ["the", "a a a a a a"], "label": ["sport", "sky"]})
    settings = {"max_length": 5, "split_long_texts": False, "train_sampling_strategy": "sequential"}
    trainer = trainer_for("language_model", tmp_path, data=data, eraser_fits=0, **settings)
    batch = next(iter(trainer.get_train_dataloader()))
    assert batch["labels"].tolist() == [[tiny.END, 3, tiny.END, -100, -100], [tiny.END, 4, 4, 4, 4]]
    assert batch["concept_labels"].tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("family", ["roberta", "bert", "gpt2"])
def test_a_text_longer_than_the_backbones_positions_is_cut(family, tmp_path):
    data = tiny.class_data(6).map(lambda row: {"text": "soup " * 200})
    model = tiny.classifier(family)
    cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=1), train_dataset=data).train()
    assert model.config.max_seq_length == (62 if family == "roberta" else 64)


@kinds
def test_activation_checkpointing_changes_nothing(kind, tmp_path):
    plain, checkpointed = (
        trained(kind, tmp_path, LoraConfig(), max_steps=3, activation_checkpointing=on) for on in (False, True)
    )
    assert checkpointed.model.get_base_model().is_gradient_checkpointing
    assert_close(checkpointed.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"entropy_loss_weight": -1}, "entropy_loss_weight"),
        ({"concept_loss_weight": float("nan")}, "concept_loss_weight"),
        ({"max_length": 1}, "at least 2"),
        ({"max_length": 65}, "at most 64"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"push_to_hub": True, "hub_strategy": "every_save"}, "hub_strategy"),
        ({"text_column": "body"}, "no column 'body'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_for("language_model", tmp_path, **settings)


def test_a_tokenizer_that_pads_with_another_token_does_not_change_the_reloaded_model(tmp_path):
    model = tiny.classifier("roberta")
    model.processing_class.pad_token = "<end>"
    trainer = cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=1), train_dataset=tiny.class_data())
    trainer.train()
    trainer.save_model()
    assert_close(
        AutoModel.from_pretrained(tmp_path)(**tiny.batch(model)).logits, model.eval()(**tiny.batch(model)).logits
    )


def test_sharding_is_refused_in_one_process(tmp_path):
    args = tiny.arguments(tmp_path)
    args.fsdp = True
    with pytest.raises(ValueError, match="several processes"):
        cbt.CBTrainer(tiny.classifier(), args)


def test_a_checkpoint_predicts_on_its_own_or_on_the_model_it_started_from(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "final_head_fit": False}
    for lora, load in [
        (None, AutoModel.from_pretrained),
        (LoraConfig(), partial(PeftModel.from_pretrained, tiny.classifier())),
    ]:
        folder = tmp_path / str(lora is None)
        model = trained("classifier", folder, lora, **settings).model.eval()
        assert_close(load(folder / "checkpoint-2")(**tiny.batch(model)).logits, model(**tiny.batch(model)).logits)


def test_a_plain_model_and_plain_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"from_backbone.*BertModel"):
        cbt.CBTrainer(tiny.backbone("bert"))
    with pytest.raises(TypeError, match="CBTrainingArguments"):
        cbt.CBTrainer(tiny.classifier(), TrainingArguments(str(tmp_path)))


def test_set_ups_that_would_lose_the_bottleneck_are_refused(tmp_path):
    with pytest.raises(ValueError, match="modules_to_save"):
        cbt.CBTrainer(
            get_peft_model(tiny.language_model(), LoraConfig(target_modules=["q_proj"])), tiny.arguments(tmp_path)
        )
    with pytest.raises(ValueError, match="PromptTuningConfig"):
        trainer_for("language_model", tmp_path, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="save_model"):
        trainer_for("language_model", tmp_path, LoraConfig()).model.get_base_model().save_pretrained(tmp_path)


@pytest.mark.parametrize(("kind", "task_type"), [("classifier", "SEQ_CLS"), ("language_model", "CAUSAL_LM")])
def test_pefts_task_types_train_and_pass_the_intervention(kind, task_type, tmp_path):
    config = LoraConfig(task_type=task_type)
    model = trained(kind, tmp_path, config, max_steps=2).model
    assert (model(**tiny.batch(model), intervene={"sky": 7}).concepts[..., 2] == 7).all()
    assert config == LoraConfig(task_type=task_type)

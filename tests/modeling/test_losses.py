"""Each loss term against a value worked out with loops and `math`, and the parameters that it moves."""

import math
from statistics import mean

import pytest
import torch
from peft import LoraConfig

import cb_transformers as cbt

from .. import tiny

NAN = math.nan


def softmax(logits):
    return [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]


def sigmoids(logits):
    return [1 / (1 + math.exp(-logit)) for logit in logits]


def binary_entropy(p, target):
    return -target * math.log(p) - (1 - target) * math.log(1 - p)


def penalties(weights):
    return [0.99 * abs(weight) + 0.005 * weight**2 for row in weights.tolist() for weight in row]


def plain_logits(model, texts):
    return model.bottleneck.read(*model.encode(**tiny.batch(model, texts))[:2]).plain_logits.tolist()


def test_the_classifiers_terms_have_their_values():
    model, labels, targets = tiny.scrambled(tiny.classifier()), [1, 0, 1], [[1, 0.25, NAN], [NAN] * 3, [NAN, NAN, 0]]
    out = model(**tiny.batch(model), labels=torch.tensor(labels), concept_labels=torch.tensor(targets))
    p = out.predicted_concepts.tolist()

    heads = (out.logits.tolist(), plain_logits(model, tiny.TEXTS))
    task = sum(mean(-math.log(softmax(row)[label]) for row, label in zip(each, labels, strict=True)) for each in heads)
    concept = mean([binary_entropy(p[0][0], 1), binary_entropy(p[0][1], 0.25), binary_entropy(p[2][2], 0)])
    assert out.loss.item() == pytest.approx(task, rel=1e-4)
    assert {name: term.item() for name, term in out.loss_terms.items()} == pytest.approx(
        {"concept": concept, "elastic_net": sum(penalties(model.bottleneck.head.weight))}, rel=1e-4
    )


def test_a_multi_label_classifiers_loss_is_binary():
    model = tiny.scrambled(tiny.classifier(problem_type="multi_label_classification"))
    out = model(**tiny.batch(model, ["soup"]), labels=torch.tensor([[1.0, 0.0]]))
    heads = map(sigmoids, (out.logits[0].tolist(), *plain_logits(model, ["soup"])))
    expected = sum(mean([binary_entropy(first, 1), binary_entropy(second, 0)]) for first, second in heads)
    assert out.loss.item() == pytest.approx(expected, rel=1e-4)


@torch.no_grad()
def detector_logits(model, text):
    """The detector's guess from the mean of the unsupervised part: the head's input less the concepts' share."""
    layers = model.bottleneck
    out = model.model(**tiny.batch(model, [text]))
    unsupervised = out.last_hidden_state - layers.state_std * layers.up(out.concepts)
    return layers.detector(layers.standardize(unsupervised[0, :-1].mean(0))).tolist()


@pytest.mark.parametrize("exclusive", [True, False])
def test_the_language_models_terms_have_their_values(exclusive):
    model = tiny.scrambled(tiny.language_model(exclusive=exclusive))
    inputs = tiny.batch(model, padding_side="right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    out = model(**inputs, labels=labels, concept_labels=torch.tensor([[1, 0, 0], [NAN] * 3, [NAN, NAN, 1]]))

    # Concepts are learned at each token that predicts another.
    reads = [model(**tiny.batch(model, [text])).concepts[0, :-1].tolist() for text in tiny.TEXTS]
    guesses = [(softmax if exclusive else sigmoids)(detector_logits(model, text)) for text in tiny.TEXTS]
    if exclusive:
        known = [(0, 0, 1), (2, 2, 1)]
        entropy = mean(sum(p * math.log(p) for p in guess) for guess in guesses)
    else:
        known = [(0, 0, 1), (0, 1, 0), (0, 2, 0), (2, 2, 1)]
        entropy = mean(-binary_entropy(p, p) for guess in guesses for p in guess)
    weights = model.lm_head.weight @ torch.diag(model.bottleneck.state_std) @ model.bottleneck.up.weight
    expected = {
        "concept": mean(mean(binary_entropy(p[concept], y) for p in reads[row]) for row, concept, y in known),
        "detection": mean(binary_entropy(guesses[row][concept], y) for row, concept, y in known),
        "entropy": entropy,
        "elastic_net": mean(penalties(weights)),
    }
    assert {name: term.item() for name, term in out.loss_terms.items()} == pytest.approx(expected, rel=1e-3)


def moved_by(model, loss):
    loss.backward()
    names = [name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    return {
        name.split("cb_bottleneck.")[1].split(".")[0] if "cb_bottleneck" in name else "pretrained" for name in names
    }


@pytest.mark.parametrize(
    ("build", "term", "layers"),
    [
        (tiny.classifier, "task", {"pretrained", "plain", "head"}),
        (tiny.classifier, "concept", {"pretrained", "reader"}),
        (tiny.classifier, "elastic_net", {"head"}),
        (tiny.language_model, "task", {"pretrained", "reader", "up", "low_rank_in", "low_rank_out"}),
        (tiny.language_model, "concept", {"pretrained", "reader"}),
        (tiny.language_model, "detection", {"detector"}),
        (tiny.language_model, "entropy", {"low_rank_in", "low_rank_out"}),
        (tiny.language_model, "elastic_net", {"up"}),
    ],
)
def test_a_term_moves_only_its_own_layers(build, term, layers):
    model = tiny.scrambled(build())
    inputs = tiny.batch(model, padding_side="right")
    labels = torch.tensor([0, 1, 1]) if build is tiny.classifier else inputs["input_ids"]
    out = model(**inputs, labels=labels, concept_labels=torch.eye(3))
    assert moved_by(model, out.loss if term == "task" else out.loss_terms[term]) == layers


@pytest.mark.parametrize("build", [tiny.classifier, tiny.language_model])
def test_unknown_labels_add_no_loss_and_no_nan(build):
    model = tiny.scrambled(build())
    loss = model(**tiny.batch(model), concept_labels=torch.full((3, 3), NAN)).loss_terms["concept"]
    assert loss == 0
    assert moved_by(model, loss) == set()


def test_a_partial_score_says_nothing_where_concepts_exclude_each_other():
    model = tiny.scrambled(tiny.language_model())

    def loss(*labels):
        return (
            model(**tiny.batch(model, ["the soup"]), concept_labels=torch.tensor([labels]))
            .loss_terms["concept"]
            .item()
        )

    assert loss(0.2, NAN, NAN) == loss(0.0, 0.0, 0.0) == 0
    assert loss(0.2, 0.0, 0.0) == pytest.approx(loss(1.0, NAN, NAN))


WEIGHTS = {
    "concept_loss_weight": 2.0,
    "detection_loss_weight": 3.0,
    "entropy_loss_weight": 5.0,
    "elastic_net_weight": 7.0,
}


@pytest.mark.parametrize("lora", [None, LoraConfig()], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("classifier", {"task": 1, "concept": 2, "elastic_net": 7}),
        ("language_model", {"task": 1, "concept": 2, "detection": 3, "entropy": 5, "elastic_net": 7}),
    ],
)
def test_the_trainer_logs_each_term_and_optimises_their_weighted_sum(kind, weights, lora, tmp_path):
    build, make_data = tiny.KINDS[kind]
    args = tiny.arguments(
        tmp_path,
        max_steps=1,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=1,
        logging_steps=1,
        **{name: value for name, value in WEIGHTS.items() if name.startswith(tuple(weights))},
    )
    trainer = cbt.CBTrainer(
        tiny.scrambled(build()), args, train_dataset=make_data(), eval_dataset=make_data(8, seed=1), peft_config=lora
    )
    trainer.train()
    for prefix, logs in zip(["", "eval_"], trainer.state.log_history, strict=False):
        assert {key for key in logs if key.endswith("loss")} == {
            f"{prefix}loss",
            *(f"{prefix}{name}_loss" for name in weights),
        }
        total = sum(weight * logs[f"{prefix}{name}_loss"] for name, weight in weights.items())
        assert logs[f"{prefix}loss"] == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_evaluated_terms_are_the_models_whatever_the_batch_size(kind, tmp_path):
    build, make_data = tiny.KINDS[kind]
    model = tiny.scrambled(build())
    trainer = cbt.CBTrainer(
        model, tiny.arguments(tmp_path, per_device_eval_batch_size=4), eval_dataset={"held_out": make_data(10)}
    )
    metrics = trainer.evaluate()
    whole = model(**trainer.data_collator(trainer.eval_dataset["held_out"].to_list()))
    for name, term in whole.loss_terms.items():
        assert metrics[f"eval_held_out_{name}_loss"] == pytest.approx(term.item(), rel=1e-4)

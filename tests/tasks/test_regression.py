"""A number as the target, from the table to the explanation."""

import csv
import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
from datasets import Dataset
from transformers import AutoModel, pipeline

import cb_transformers as cbt
from cb_transformers.fitting.linear_head import fit_linear_head
from cb_transformers.fitting.margin import lowest_number_margin

from .. import tiny
from ..cli.test_commands import json_lines, run
from ..labeling import test_proposing
from ..mock_endpoint import mock_endpoint

# -100 is also what a loss takes for "no label".
PRICES = {"sport": 250_000, "food": -100, "sky": 90_000}
TEXTS = {"sport": "ball team goal", "food": "soup bread cake", "sky": "rain moon star"}


def priced(rows, unit=1.0):
    data = tiny.topic_data(rows)
    own = {name: [float(topic == name) for topic in data["label"]] for name in tiny.CONCEPTS}
    return Dataset.from_dict({"text": list(data["text"]), "Price": [PRICES[t] * unit for t in data["label"]], **own})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    priced(120).map(lambda row: {"Price": f"${row['Price']:,.2f}"}, remove_columns="Price").to_csv(folder / "rows.csv")
    (folder / "concepts.txt").write_text("\n".join(tiny.CONCEPTS))
    flags = ("--concepts", folder / "concepts.txt", "--backbone", tiny.save_backbone(folder / "backbone", "bert"))
    flags += ("--task", "regress", "--label-column", "price", "--learning-rate", 1e-3, "--epochs", 20)
    (folder / "summary.txt").write_text(run("train", folder / "rows.csv", "--out", folder / "model", *flags).stdout)
    return folder


def test_contributions_are_in_the_targets_unit_and_add_up_to_the_number(folder):
    named = 0
    for topic, text in TEXTS.items():
        [row] = json_lines(folder / "model", "--text", text)
        assert (row["label"], row["score"]) == ("Price", row["logit"])
        assert row["logit"] == pytest.approx(PRICES[topic], abs=30_000)
        parts = [each["contribution"] for each in row["concepts"]]
        assert row["bias"] + sum(parts) + row["remainder"] == pytest.approx(row["logit"])
        if row["named"]:
            named += 1
            assert (row["concepts"][0]["name"], row["concepts"][0]["evidence"]["text"]) == (topic, text)
    assert named
    summary = (folder / "summary.txt").read_text()
    assert ("It is off by" in summary, "\nPrice: " in summary, "Accuracy" in summary) == (True, True, False)
    assert "Its answer is a number: Price." in (folder / "model" / "README.md").read_text()


def test_the_model_the_pipeline_onnx_and_the_commands_give_one_number(folder, tmp_path):
    model, texts = AutoModel.from_pretrained(folder / "model"), list(TEXTS.values())
    assert (model.config.problem_type, model.config.num_labels) == ("regression", 1)
    expected = model(**(batch := tiny.batch(model, texts))).logits[:, 0].tolist()
    close = pytest.approx(expected, abs=1)
    assert [each["score"] for each in pipeline("text-classification", str(folder / "model"))(texts)] == close
    (tmp_path / "new.csv").write_text("\n".join(["text", *texts]))
    rows = csv.DictReader(io.StringIO(run("predict", folder / "model", tmp_path / "new.csv").stdout))
    assert [float(row["score"]) for row in rows] == close
    assert run("predict", folder / "model", "--text", texts[0]).stdout.startswith(f"Price: {expected[0]:.4g}")
    cbt.export_onnx(model, tmp_path / "model.onnx")
    feed = {name: batch[name].numpy() for name in ("input_ids", "attention_mask")}
    feed["intervene"] = np.full((3, 3), np.nan, dtype=np.float32)
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], feed)[0][:, 0].tolist() == close


def test_an_intervention_moves_the_number_by_the_weight_and_a_lowering_reason_comes_first(folder):
    model = cbt.load_model(folder / "model")
    with torch.no_grad():
        model.bottleneck.head.weight.copy_(torch.tensor([[10.0, -30.0, 0.0]]))
    found = cbt.explain(model, "the", intervene={"sport": 1, "food": 1})
    assert [(each.name, each.contribution) for each in found.concepts] == [("food", -30), ("sport", 10)]
    assert (found.logit, found.flip) == (pytest.approx(found.bias - 20), None)


def test_audit_and_refit_read_the_column_of_training(folder, tmp_path):
    report = json.loads(run("audit", folder / "model", folder / "rows.csv", "--json").stdout)
    assert report["mean_absolute_error"]["value"] < 15_000
    assert report["reason_precision"]["value"] == 1
    run("edit", folder / "model", "--out", tmp_path / "edited", "--remove", "sport", "--refit", folder / "rows.csv")
    assert cbt.load_model(tmp_path / "edited").bottleneck.head.weight[0, 0] == 0


def test_the_trainer_learns_the_same_in_any_unit(tmp_path):
    def answers(unit):
        model = cbt.CBLLMForSequenceClassification.from_backbone(
            tiny.backbone("bert"), tiny.CONCEPTS, processing_class=tiny.tokenizer(), problem_type="regression"
        )
        data = priced(48, unit)
        trainer = cbt.CBTrainer(model, tiny.arguments(tmp_path, label_column="Price"), None, data, data)
        trainer.train()
        return trainer.predict(data).predictions[:, 0] / unit, trainer.evaluate()["eval_mean_absolute_error"] / unit

    (large, error), (small, same_error) = answers(1), answers(2**-30)
    np.testing.assert_allclose(small, large, atol=50)
    assert same_error == pytest.approx(error, rel=0.01)
    assert error < 75_000  # and the best single number is off by 83,000


def test_the_plain_head_keeps_to_the_numbers_that_training_has_seen(folder):
    model = cbt.load_model(folder / "model")
    batch, bottleneck = tiny.batch(model, ["the"]), model.bottleneck
    bottleneck.margin.fill_(1e6)
    for bias, end in ((-100, PRICES["food"]), (100, PRICES["sport"])):
        bottleneck.plain.bias.data.fill_(bias)
        assert model.eval()(**batch).logits.item() == end
        assert model.train()(**batch, labels=torch.tensor([float(end)])).loss == 0
        assert model(**batch, labels=torch.tensor([0.0])).loss > 1000
    model(**batch, labels=torch.tensor([400_000.0]))
    assert model.eval()(**batch).logits.item() == 400_000


def test_concepts_are_proposed_for_low_and_high_numbers():
    data = test_proposing.tickets().map(lambda row: {"stars": 1 + 4 * (row["label"] == "praise")})
    with mock_endpoint(test_proposing.answer) as server:
        chat = cbt.ChatEndpoint(server.url, "large")
        concepts = cbt.draft_concepts(data, task="regress", label_column="stars", writer=chat, scorer=chat)
    assert (concepts["The screen is broken."].classes, concepts["The price was low."].classes) == (("low",), ("high",))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["1", "many"], {}, "Row 2 of .* holds 'many', and no number"),
        (["2", "2"], {}, "Every row has the number 2"),
        (["1", "2"], {"balance": True}, "`balance` does not apply"),
        (["1", "2"], {"recipe": "published"}, "`recipe` does not apply"),
    ],
)
def test_what_cannot_be_a_regression_is_refused(labels, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        cbt.train(Dataset.from_dict({"text": ["a", "b"], "label": labels}), tmp_path, task="regress", **options)


def test_the_head_finds_the_weights_keeps_plain_signs_and_heeds_its_limit():
    concepts = (torch.rand(400, 4) < 0.3).float()
    head, targets = torch.nn.Linear(4, 1), 1000 + concepts @ torch.tensor([500.0, -200, 20, 0])
    fit_linear_head(head, concepts, targets, 1e-5, None)
    assert (head.weight[0, :2].tolist(), head.bias.item()) == (
        pytest.approx([500, -200], abs=5),
        pytest.approx(1000, abs=10),
    )
    fit_linear_head(head, concepts, targets, 1e-5, 1)
    assert (head.weight[0] != 0).tolist() == [True, False, False, False]


def test_the_margin_leaves_out_the_rows_that_would_add_too_much_error():
    leads, truth = torch.tensor([3.0, 2.0, 1.0, 0.5]), torch.zeros(4)
    plain = truth + 1
    assert lowest_number_margin(leads, plain + torch.tensor([0, 0.1, 2, -1]), plain, truth) == pytest.approx(1.001)
    assert lowest_number_margin(leads, plain, plain, truth) == 0.25


@pytest.mark.parametrize(("plain_errors", "errors"), [([0, 0, 10], [0.1, 0.5, 10]), ([1, 1, 1], [0, 2, 1])])
def test_the_margin_guards_the_mean_error_and_the_squared_one(plain_errors, errors):
    leads, values, plain = (torch.tensor(each).float() for each in ([3, 2, 1], errors, plain_errors))
    assert lowest_number_margin(leads, values, plain, torch.zeros(3)) == pytest.approx(2.001)

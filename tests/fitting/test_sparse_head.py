import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import cb_transformers as cbt
from cb_transformers.fitting.sparse_head import solve_elastic_net, solve_with_limits

from .. import tiny

PENALTY = 0.01


def problem(classes):
    features = torch.rand(300, 12).double() * torch.logspace(-1, 0.3, 12).double()
    features[:, 0] = 0.5
    scores = 4 * (features - features.mean(0))[:, 8:] @ torch.randn(4, classes).double()
    return features, scores + torch.randn(300, classes)


def saga(features, labels, penalty, weights=None):
    model = LogisticRegression(
        solver="saga", l1_ratio=0.99, C=1 / (penalty * len(features)), tol=1e-9, max_iter=20_000, random_state=0
    )
    model.fit(features.numpy(), labels.numpy(), sample_weight=None if weights is None else weights.numpy())
    return torch.tensor(model.coef_), torch.tensor(model.intercept_)


def test_the_fit_reaches_scikit_learns_optimum_with_true_zeros():
    features, scores = problem(3)
    labels = scores.argmax(1)

    def objective(weight, bias):
        return (
            F.cross_entropy(features @ weight.T + bias, labels)
            + PENALTY * (0.99 * weight.abs() + 0.005 * weight**2).sum()
        )

    ours, theirs = (
        solve_elastic_net(features, labels, (torch.randn(3, 12), torch.randn(3)), PENALTY),
        saga(features, labels, PENALTY),
    )
    assert objective(*ours).item() == pytest.approx(objective(*theirs).item(), abs=1e-7)
    assert torch.equal(ours[0] == 0, theirs[0] == 0)
    assert 0.5 < (ours[0] == 0).float().mean() < 1


def test_a_weighted_fit_is_scikit_learns():
    features, scores = problem(3)
    labels = scores.argmax(1)
    weights = torch.tensor([0.2, 1.0, 3.0])[labels]
    weight, _ = solve_elastic_net(features, labels, (torch.zeros(3, 12), torch.zeros(3)), PENALTY, weights=weights)
    assert_close(weight, saga(features, labels, PENALTY, weights)[0], atol=5e-3, rtol=0)
    assert not torch.allclose(weight, saga(features, labels, PENALTY)[0], atol=0.1)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_limit_per_class_keeps_the_features_that_matter(multi_label):
    features = torch.rand(600, 12).double()
    true_weight = torch.zeros(3, 12).double()
    true_weight[[0, 0, 1, 1, 2, 2], [0, 5, 2, 7, 4, 11]] = 8.0
    scores = (features - 0.5) @ true_weight.T + torch.randn(600, 3)
    labels, start = (scores > 0).float() if multi_label else scores.argmax(1), (torch.zeros(3, 12), torch.zeros(3))
    assert solve_elastic_net(features, labels, start, 1e-4)[0].count_nonzero(1).min() > 2
    assert torch.equal(solve_with_limits(features, labels, start, 1e-4, [2])[2][0] != 0, true_weight != 0)


def test_the_limit_reaches_the_head_from_fit_head_and_from_the_trainer(tmp_path):
    model = tiny.classifier()
    args = tiny.arguments(tmp_path, head_concepts_per_class=1)
    cbt.CBTrainer(model, args, train_dataset=tiny.class_data()).train()
    assert model.bottleneck.head.weight.count_nonzero(1).tolist() == [1, 1]
    cbt.fit_head(model, tiny.class_data(), penalty=0, concepts_per_class=2)
    assert model.bottleneck.head.weight.count_nonzero(1).tolist() == [2, 2]


def test_a_multi_label_fit_is_one_binary_fit_per_label():
    features, scores = problem(2)
    labels = (scores > 0).float()
    weight, bias = solve_elastic_net(features, labels, (torch.zeros(2, 12), torch.zeros(2)), PENALTY)
    for index in range(2):
        # Our cross-entropy is a mean over both labels, which doubles the penalty on each.
        expected = saga(features, labels[:, index], 2 * PENALTY)
        assert_close((weight[index, None], bias[index, None]), expected, atol=2e-3, rtol=0)


def test_fit_head_changes_the_head_alone_and_drops_a_removed_concept():
    model = tiny.scrambled(tiny.classifier()).train()
    model.remove_concepts("sky")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    cbt.fit_head(model, tiny.class_data())
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {"cb_bottleneck.head.weight", "cb_bottleneck.head.bias", "cb_bottleneck.margin"}
    assert model.bottleneck.head.weight.any(0).tolist()[1:] == [True, False]
    assert model.training


def test_a_head_left_without_weights_is_reported(warnings_logged):
    cbt.fit_head(tiny.classifier(), tiny.class_data(), penalty=10)
    assert "no weight left" in warnings_logged.text


def test_fit_head_refuses_a_language_model_and_a_diverged_one():
    with pytest.raises(TypeError, match="classifier"):
        cbt.fit_head(tiny.language_model(), tiny.topic_data())
    model = tiny.classifier()
    model.bottleneck.state_mean.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        cbt.fit_head(model, tiny.class_data())

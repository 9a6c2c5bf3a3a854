import pytest
import torch
from torch import nn

from cb_transformers.fitting.corrections import Tokens, correct_reader

ROWS, WIDTH = 200, 32


@pytest.fixture
def read():
    """Two classes of 100 texts with three tokens each. Concept 0 is found in all, and concept 1 in none."""
    members = nn.functional.one_hot(torch.arange(ROWS) % 2).bool()
    states = torch.randn(ROWS, 3, WIDTH)
    states[..., 0] += 6 * members[:, :1] - 3
    reader = nn.Linear(WIDTH, 2)
    reader.weight.data[:, 0], reader.bias.data = 0, torch.tensor([3.0, -4.0])
    tokens = Tokens(states.flatten(0, 1), torch.arange(ROWS).repeat_interleave(3), ROWS)

    def read(answers):
        labels = torch.full((ROWS, 2), torch.nan)
        for (row, concept), value in answers.items():
            labels[row, concept] = value
        overruled = correct_reader(reader, tokens, labels, members) if answers else []
        return tokens.highest(reader.weight, reader.bias).detach(), overruled

    return read


def test_a_concept_that_is_refused_throughout_a_class_leaves_that_class_and_no_other(read):
    before, _ = read({})
    after, overruled = read({(row, 0): 0 for row in range(0, 40, 2)})
    assert (before[:, 0] > 0).all()
    assert overruled == [(0, 0)]
    assert ((after[::2, 0] > 0).sum(), (after[1::2, 0] > 0).sum()) == (0, 100)
    assert after[:, 1].equal(before[:, 1])


@pytest.mark.parametrize("kind", ["few", "mixed", "weakest"])
def test_refusals_that_may_be_exceptions_leave_most_of_the_class_its_concept(kind, read):
    rows = 2 * read({})[0][::2, 0].argsort()[:20] if kind == "weakest" else torch.arange(0, 40, 2)
    values = {"few": [0] * 5, "mixed": [0] * 16 + [1] * 4, "weakest": [0] * 20}[kind]
    after, overruled = read({(int(row), 0): value for row, value in zip(rows, values, strict=False)})
    assert overruled == []
    assert (after[::2, 0] > 0).sum() > 40


def test_answers_of_yes_lower_the_threshold_for_rows_that_nobody_answered(read):
    before, _ = read({})
    after, _ = read({(row, 1): 1 for row in range(30)})
    assert (after[:30, 1] > 0).all()
    assert after[30:, 1].mean() > before[30:, 1].mean() + 1

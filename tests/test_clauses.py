from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cb_transformers.clauses import clause_spans, evidence_spans


@pytest.mark.parametrize(
    "clauses",
    [
        ["The soup was cold,", " but our waiter was kind.", " Never again!"],
        ["The food, however, was bad."],
        ["It cost 3.50 for 1,200 grams"],
        ["The bread was fresh", " and the room was quiet"],
        ["first line", "\nsecond line"],
        ["汤很好喝。", "服务员很粗鲁。"],
        ["लेकिन दोस्तो, खाना बहुत अच्छा था।", " सेवा धीमी थी।"],
    ],
)
def test_a_text_is_cut_at_sentences_and_at_pauses_between_whole_claims(clauses):
    text = "".join(clauses)
    assert [text[start:end] for start, end in clause_spans(text)] == [each.strip() for each in clauses]


@given(
    st.lists(st.sampled_from(["soup", "but", "and the", ".", ",", " ", " ", "\n", "—", "汤", "?!", '"'])).map("".join)
)
def test_the_clauses_are_in_order_and_hold_all_but_the_spaces(text):
    spans = clause_spans(text)
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert "".join("".join(text[start:end] for start, end in spans).split()) == "".join(text.split())


def test_evidence_keeps_a_list_together_and_ends_at_a_turn():
    text = "All was superb: the soup we had, the bread and wine, but our waiter was rude. We left."
    assert [text[start:end].split()[0] for start, end in evidence_spans(text)] == ["All", "but", "We"]


def test_a_text_without_punctuation_is_cut_too():
    text = "soup " * 1000
    assert {len(text[start:end].split()) for start, end in clause_spans(text)} == {40}


@pytest.mark.parametrize("piece", [".", "!", "- ", ". ", ", ", " ", "a'"])
def test_a_long_run_of_one_mark_is_one_pass(piece):
    """With backtracking this would not end."""
    text = piece * 300_000 + "a"
    assert clause_spans(text)[-1][1] == len(text)

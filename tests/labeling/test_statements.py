import pytest
from hypothesis import given
from hypothesis import strategies as st

import cb_transformers as cbt
from cb_transformers.labeling.languages import MULTILINGUAL
from cb_transformers.labeling.statements import parse_statements, restates_a_class, say_too_little, with_a_subject


@pytest.mark.parametrize(
    "reply",
    [
        "The soup was cold.\nWaiters were rude.\nThe bill was",
        "Here are the reasons:\n1. The soup was cold.\n2) **Waiters were rude!**",
        "- The soup was cold\n- Waiters were rude",
        '["The soup was cold.", "Waiters were rude."]',
        "The soup was cold. Waiters were rude. The soup was cold.",
        "The soup was cold.\nMaria was rude.\nIt was in Paris.\nIt cost 40 euros.\nBad.\nWaiters were rude.",
        "The soup was cold.\nThe soup was thin and the bread was old.\nIt was late, again.\nWaiters were rude.",
    ],
)
def test_only_whole_sentences_of_one_claim_without_names_or_numbers_are_read_from_a_reply(reply):
    assert parse_statements(reply, {"waiters"}) == ["The soup was cold.", "Waiters were rude."]


def test_statements_are_read_in_other_scripts_and_with_german_nouns():
    assert parse_statements("服务很好。\n菜很好但是太贵。\n价格太高了！", ()) == ["服务很好。", "价格太高了。"]
    reply = "Das Essen war kalt.\nDas Essen war kalt und teuer.\nDas war Herr Weber."
    assert parse_statements(reply, {"das", "essen"}) == ["Das Essen war kalt."]


@given(st.text() | st.text("The Ia.\n-*1,'好。", max_size=40))
def test_any_reply_gives_statements_that_read_back_as_themselves(reply):
    statements = parse_statements(reply, set())
    assert parse_statements("\n".join(statements), set()) == statements


@pytest.mark.parametrize(
    ("statement", "restates"),
    [
        ("This is about technology.", True),
        ("This is a sporting event.", True),
        ("The review is not positive.", True),
        ("It is a natural place.", True),
        ("The top-up failed.", True),
        ("The text is about a top-up.", False),
        ("It is a place.", False),
        ("The technology is new.", False),
        ("This is about a sports team.", False),
        ("This is about cartoons.", False),
    ],
)
def test_a_statement_restates_a_class_if_it_says_all_of_its_name_and_nothing_else(statement, restates):
    classes = ["Sci/Tech", "Sports", "positive", "NaturalPlace", "car", "top_up_failed"]
    assert restates_a_class(statement, classes) is restates


def test_class_names_and_bare_verdicts_say_too_little_in_any_language():
    empty = [
        "The sentence is negative.",
        "It is a great movie.",
        "Es war großartig.",
        "真令人失望。",
        "It is about technology.",
    ]
    specific = ["The food was bad.", "Der Service war langsam.", "价格太高了。", "The text is about baseball."]
    found = say_too_little(
        [*empty, *specific], ["negativ", "Technik", "体育"], cbt.CosineScorer(MULTILINGUAL.embedder)
    )
    assert found.tolist() == [True] * len(empty) + [False] * len(specific)


@pytest.mark.parametrize(
    ("written", "reworded"),
    [
        ("It is about a card.", "The text is about a card."),
        ("It asks why.", "The text asks why."),
        ("It's broken.", "Something is broken."),
        ("It is a comedy.", "It is a comedy."),
    ],
)
def test_a_bare_it_gets_a_subject(written, reworded):
    assert with_a_subject(written) == reworded

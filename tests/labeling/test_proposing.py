import random

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import cb_transformers as cbt
from cb_transformers.labeling.proposing import parse_statements, restates_a_class

from ..mock_endpoint import mock_endpoint

# What the mock writer says of each class, and the word that makes the mock scorer find it in a text.
STATEMENTS = {
    "complaint": {
        "The parcel came late.": "late",
        "The parcel came very late.": "late",
        "The screen is broken.": "broken",
        "This is a complaint.": "angry",
        "The customer wrote a message.": "hello",
        "A dragon guards the castle.": "dragon",
        "The courier was Bob.": "late",
    },
    "praise": {"The price was low.": "cheap", "The staff were kind.": "kind", "The parcel came late.": "late"},
}
CUES = STATEMENTS["complaint"] | STATEMENTS["praise"]


def tickets():
    rng, words = random.Random(0), {"complaint": ["angry late", "angry broken"], "praise": ["cheap", "kind"]}
    rows = [{"text": f"hello {rng.choice(words[label])} {n}", "label": label} for n in range(8) for label in words]
    return Dataset.from_list(rows)


def answer(question):
    if question.startswith("Text: "):
        text, statement, _ = question.split("\n\n")
        return "yes" if CUES[statement.removeprefix("Statement: ")] in text else "no"
    return "\n".join(STATEMENTS[question.split()[-1].rstrip("?")])


def test_duplicates_class_names_personal_names_and_what_never_or_always_applies_are_dropped():
    with mock_endpoint(answer) as server:
        chat = cbt.ChatEndpoint(server.url, "large")
        concepts = cbt.propose_concepts(tickets(), writer=chat, scorer=chat)
        asked = len(server.requests)
        assert cbt.propose_concepts(tickets(), writer=chat, scorer=chat) == concepts
        assert len(server.requests) == asked
        assert len(cbt.propose_concepts(tickets(), writer=chat, scorer=chat, concepts_per_class=1)) == 2
    assert sorted((*concept.classes, CUES[concept.name]) for concept in concepts) == [
        ("complaint", "broken"),
        ("complaint", "late"),
        ("praise", "cheap"),
        ("praise", "kind"),
    ]


@pytest.mark.parametrize(
    ("reply", "message"),
    [("food, price", "no usable statement.*'food, price'"), ("A dragon guards the castle.", "None of")],
)
def test_a_writer_without_a_useful_statement_is_named_as_the_cause(reply, message):
    with mock_endpoint(lambda question: "no" if question.startswith("Text: ") else reply) as server:
        chat = cbt.ChatEndpoint(server.url, "large")
        with pytest.raises(ValueError, match=message):
            cbt.propose_concepts(tickets(), writer=chat, scorer=chat)


def test_a_single_class_is_refused():
    with pytest.raises(ValueError, match="'label' holds a single class"):
        cbt.propose_concepts(Dataset.from_dict({"text": ["a", "b"], "label": ["x", "X "]}))


@pytest.mark.parametrize(
    "reply",
    [
        "The soup was cold.\nWaiters were rude.\nThe bill was",
        "Here are the reasons:\n1. The soup was cold.\n2) **Waiters were rude!**",
        "- The soup was cold\n- Waiters were rude",
        '["The soup was cold.", "Waiters were rude."]',
        "The soup was cold. Waiters were rude. The soup was cold.",
        "The soup was cold.\nMaria was rude.\nIt was in Paris.\nIt cost 40 euros.\nBad food.\nWaiters were rude.",
    ],
)
def test_only_whole_sentences_without_names_or_numbers_are_read_from_a_reply(reply):
    assert parse_statements(reply, {"waiters"}) == ["The soup was cold.", "Waiters were rude."]


@given(st.text() | st.text("The Ia.\n-*1,'", max_size=40))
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
        ("The technology is new.", False),
        ("This is about a sports team.", False),
        ("This is about cartoons.", False),
    ],
)
def test_a_statement_restates_a_class_if_it_says_nothing_else(statement, restates):
    assert restates_a_class(statement, ["Sci/Tech", "Sports", "positive", "NaturalPlace", "car"]) is restates

import random
import re

import numpy as np
import pytest
from datasets import Dataset

import cb_transformers as cbt
from cb_transformers.labeling.selection import Coverage

from ..mock_endpoint import mock_endpoint

# What the mock writer says of a text with the word, by which the mock scorer also finds the statement.
STATEMENTS = {
    "The parcel came late.": "late",
    "The parcel came very late.": "late",
    "This is a complaint.": "late",
    "The courier was Bob.": "late",
    "The parcel was late and wet.": "late",
    "The screen is broken.": "broken",
    "The price was low.": "cheap",
    "The staff were kind.": "kind",
}
USELESS = {"The customer wrote a message.": "hello", "A dragon guards the castle.": "dragon"}
CUES = STATEMENTS | USELESS
TEXTS = {
    "complaint": ["my parcel came late", "the screen is broken"],
    "praise": ["the price was cheap", "the staff were kind"],
}


def tickets(texts=TEXTS, rows=20):
    rng = random.Random(0)
    return Dataset.from_list(
        [{"text": f"hello {rng.choice(texts[label])} {n}", "label": label} for n in range(rows) for label in texts]
    )


def verdict(question, cues=CUES):
    text, statement, _ = question.split("\n\n")
    return "yes" if cues.get(statement.removeprefix("Statement: "), "\0") in text else "no"


def answer(question):
    if question.startswith("Text: "):
        return verdict(question)
    shown = question.rpartition("These:")[2]
    return "\n".join([*(statement for statement, cue in STATEMENTS.items() if cue in shown), *USELESS])


def propose(answer, data=None, **settings):
    with mock_endpoint(answer) as server:
        chat = cbt.ChatEndpoint(server.url, "large")
        return cbt.propose_concepts(data or tickets(), writer=chat, scorer=chat, **settings)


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
    assert not {"This is a complaint.", "The courier was Bob.", "The parcel was late and wet."} & {*concepts.names}


def test_a_later_round_reads_the_rows_that_are_still_unexplained(monkeypatch):
    monkeypatch.setattr("cb_transformers.labeling.search.FEWEST_GROUPS", 0)  # which leaves one group a round

    def from_groups_alone(question):
        return answer(question) if question.startswith(("Text: ", "Others:")) else "Nothing."

    counts = [len(propose(from_groups_alone, rounds=rounds)) for rounds in (1, 2, 4)]
    assert counts == [1, 2, 4]
    assert len(propose(from_groups_alone, budget=1)) == 1


def test_phrases_and_parts_of_class_names_become_concepts_without_the_writer():
    texts = {
        "card_lost": ["i cannot find my card", "where is my card"],
        "card_fee": ["why was there a fee on my card", "what is the fee for a card"],
        "other": ["i want to talk about my mortgage", "tell me about a mortgage"],
    }

    def scorer_alone(question):
        topic = re.search(r"Statement: The text is about an? (\w+)", question)
        return verdict(question, {topic[0][11:] + ".": topic[1]} if topic else {}) if "Text: " in question else "No."

    concepts = propose(scorer_alone, tickets(texts))
    assert concepts["The text is about a fee."].classes == ("card_fee",)
    assert concepts["The text is about a mortgage."].classes == ("other",)
    assert "card_lost" in concepts["The text is about a card."].classes


def test_in_another_language_short_clauses_of_common_words_are_candidates():
    good, bad, rare = "Das Essen war frisch.", "Der Kellner war langsam.", "Der Kellner war Fridolin."
    rows = [
        {"text": f"{text} Wir waren am {n}. Tag dort.", "label": label}
        for n in range(12)
        for label, text in (("gut", good), ("schlecht", bad))
    ]
    rows.append({"text": rare, "label": "schlecht"})
    asked = []

    def reads_german(question):
        asked.append(question)
        return verdict(question, {good: "frisch", bad: "langsam"}) if question.startswith("Text: ") else "No."

    assert propose(reads_german, Dataset.from_list(rows)) == cbt.ConceptSet({"gut": [good], "schlecht": [bad]})
    assert not any(f"Statement: {rare}" in question for question in asked)


@pytest.mark.parametrize(
    ("reply", "message"),
    [("food, price", "usable statement.*'food, price'"), ("A dragon guards the castle.", "None of")],
)
def test_a_writer_without_a_useful_statement_is_named_as_the_cause(reply, message):
    data = tickets({"complaint": ["late"], "praise": ["cheap"]})
    with pytest.raises(ValueError, match=message):
        propose(lambda question: "no" if question.startswith("Text: ") else reply, data)


def test_a_single_class_and_senseless_limits_are_refused():
    with pytest.raises(ValueError, match="'label' holds a single class"):
        cbt.propose_concepts(Dataset.from_dict({"text": ["a", "b"], "label": ["x", "X "]}))
    with pytest.raises(ValueError, match="`rounds` must be at least 1"):
        cbt.propose_concepts(tickets(), rounds=0)


@pytest.mark.parametrize("several", [False, True])
def test_a_candidate_gains_only_by_the_rows_that_the_concepts_leave_open(several):
    rows = np.arange(200)
    members = np.column_stack([rows < 100, rows >= (90 if several else 100)])
    first, second, everywhere, by_chance = rows < 40, (rows >= 40) & (rows < 80), rows >= 0, rows % 5 == 0
    coverage, candidates = Coverage(members), np.column_stack([first, second, everywhere, by_chance])
    assert (coverage.gains(candidates) >= coverage.least_gain).tolist() == [True, True, False, False]
    assert not coverage.named.any()
    coverage.fit(first[:, None])
    assert (coverage.gains(candidates) >= coverage.least_gain).tolist() == [False, True, False, False]
    assert coverage.named.tolist() == first.tolist()

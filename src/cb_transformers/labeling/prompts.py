"""What the writer of concepts is asked. All examples are model-written, and from other fields than any benchmark's.

A small model copies the form of its examples, so it is asked for topics and for claims apart.
"""

import re
from collections.abc import Sequence

from ..data.chats import Messages
from .cache import cached_map
from .chat import Chat

SHOWN_CHARACTERS = 140
REPLY_TOKENS = 20

RULES = "Each makes one claim that could be true of many texts, with no names or numbers."
TOPICS = f"Say what the texts are about, in two short statements. Be specific. {RULES}"
CLAIMS = f"Say what the last texts all claim or ask, unlike the others, in two short statements. {RULES}"
PHRASES = f"Say what the words in brackets tell us, in a short statement. {RULES}"

# Like texts; texts of another class; their topics; their claims.
GROUPS = [
    (
        ["Prune roses to 30 cm before March, says Kew", "Mulch keeps weeds down", "when to sow tomatoes outdoors"],
        ["Tomato soup needs a pinch of sugar"],
        "It is about gardening.\nIt is about plants.",
        "It gives advice.\nSomething is being grown.",
    ),
    (
        ["i cried at the end", "a memoir that breaks your heart", "the last chapter is deeply touching"],
        ["the last chapter drags"],
        "It is about the ending.\nIt is about grief.",
        "The story is moving.\nThe ending is sad.",
    ),
    (
        ["Where do I change my password?", "How can I get a new password, I forgot mine", "how to reset my login"],
        ["Someone stole my password!"],
        "It is about a password.\nIt is about logging in.",
        "It asks how to do something.\nSomething was forgotten.",
    ),
    (
        ["Lid split after one wash.", "the Brewline kettle came with a dent", "and the handle snapped off"],
        ["The lid fits nicely."],
        "It is about a kettle.\nIt is about damage.",
        "The product was damaged.\nSomething broke.",
    ),
    (
        ["Nurse Amal explained everything twice", "Kind doctors, never in a hurry.", "The GP really listened,"],
        ["The doctor barely looked at me."],
        "It is about a doctor.\nIt is about medical care.",
        "The doctors were patient.\nThe care was good.",
    ),
]
PHRASES_IN_TEXTS = [
    ("The lid was [cracked] when it came", "Something was cracked."),
    ("Farmers fear for the [wheat harvest] in Kansas", "It is about the wheat harvest."),
    ("[Where can I] find the manual?", "It asks where something is."),
    ("a warm, [witty] memoir", "The book is witty."),
    ("Why has my licence [expired]?", "Something has expired."),
    ("Dr Lee was so [patient] with us", "The doctor was patient."),
    ("[renewal]", "It is about a renewal."),
    ("I [misplaced] the key on Sunday", "Something was misplaced."),
]


def topic_question(alike: Sequence[str]) -> Messages:
    return _conversation(TOPICS, [(_listed(texts), topics) for texts, _, topics, _ in GROUPS], _listed(alike))


def claim_question(alike: Sequence[str], unlike: Sequence[str]) -> Messages:
    """`unlike` are of the class that `alike` are taken for."""

    def contrast(alike: Sequence[str], unlike: Sequence[str]) -> str:
        return f"Others:\n{_listed(unlike)}\nThese:\n{_listed(alike)}"

    return _conversation(CLAIMS, [(contrast(*each[:2]), each[3]) for each in GROUPS], contrast(alike, unlike))


def phrase_question(phrase: str, clause: str | None) -> Messages:
    clause = " ".join((clause or "").split())
    found = re.search(r"\W*".join(map(re.escape, phrase.split())), clause, re.I)
    if found is None:
        return _conversation(PHRASES, PHRASES_IN_TEXTS, f"[{phrase}]")
    before, after = clause[: found.start()][-SHOWN_CHARACTERS // 2 :], clause[found.end() :][: SHOWN_CHARACTERS // 2]
    return _conversation(PHRASES, PHRASES_IN_TEXTS, f"{before}[{found[0]}]{after}")


def _listed(texts: Sequence[str]) -> str:
    return "\n".join(f"- {' '.join(text.split())[:SHOWN_CHARACTERS]}" for text in texts)


def _conversation(instruction: str, examples: Sequence[tuple[str, str]], question: str) -> Messages:
    messages = [{"role": "system", "content": instruction}]
    for asked, answer in examples:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": question}]


def write_replies(writer: Chat, questions: Sequence[Messages]) -> list[str]:
    return cached_map(
        lambda batch: writer.reply(batch, REPLY_TOKENS),
        questions,
        identity=writer.identity,
        batch_size=writer.batch_size,
        task="Reading texts",
        warm_up=writer.load,
        failure=lambda: writer.failure,
    )

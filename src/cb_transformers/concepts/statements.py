"""Asking a chat model why texts have their labels, and keeping the statements that are worded like concepts."""

import re
from collections.abc import Collection, Iterable, Sequence

from .cache import cached_map
from .chat import Chat, Conversation

# Asked for a list per class, a small model repeats itself. Shown one text at a time without its label, it names the
# topic and misses the opinion.
INSTRUCTION = (
    "Give three different reasons why the text has its label. Each reason is a short, simple sentence that could be "
    "true of many other texts, with no names or numbers."
)
WORKED_EXAMPLES = [
    (
        "Senate backs rail bill, 61 to 38, after unions threaten a walkout over pay",
        "politics",
        "This is about a new law.\nWorkers are on strike.\nThis is about a vote.",
    ),
    (
        "a warm , witty memoir whose pages fly by , and i cried at the end",
        "positive",
        "The book is funny.\nThe story is moving.\nThe pace is lively.",
    ),
    (
        "The Orla Viaduct is a stone railway bridge in northern Spain, completed in 1884 and now a protected "
        "monument.",
        "Landmark",
        "This is about a bridge.\nThe site is historic.\nThis is about a railway.",
    ),
    (
        "Ordered the blue kettle on 3 May and it turned up two weeks later with a cracked lid. Nobody at Brewline "
        "answers my emails.",
        "negative",
        "The delivery was late.\nThe product was damaged.\nThe staff were unhelpful.",
    ),
]
TEXT_CHARACTERS = 320
REPLY_TOKENS = 26
WORDS_IN_A_CONCEPT = range(3, 13)


def words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text)


OPENERS = {"a", "an", "he", "i", "it", "she", "someone", "the", "there", "these", "they", "this", "we"}
# Words that say nothing of their own in "This is a negative review." or "The topic is related to sports."
FRAME = OPENERS | set(
    words(
        "about and are article as category class comment describes description event experience feedback field focus "
        "has in is issue its kind label labelled message news not of on or overall related review reviews s sentiment "
        "story text to tone topic type very was were"
    )
)


def write_replies(writer: Chat, examples: Sequence[tuple[str, str]]) -> list[str]:
    """The writer's reply to each pair of a text and its label."""
    return cached_map(
        lambda batch: writer.reply(batch, REPLY_TOKENS),
        [_conversation(text, label) for text, label in examples],
        identity=writer.identity,
        batch_size=writer.batch_size,
        task="Reading texts",
        warm_up=writer.load,
        failure=lambda: writer.failure,
    )


def _conversation(text: str, label: str) -> Conversation:
    messages = [{"role": "system", "content": INSTRUCTION}]
    for shown, its_label, reply in [*WORKED_EXAMPLES, (" ".join(text.split())[:TEXT_CHARACTERS], label, "")]:
        messages.append({"role": "user", "content": f"{shown}\nWhy is this labelled {its_label}?"})
        messages.append({"role": "assistant", "content": reply})
    return messages[:-1]


def parse_statements(reply: str, common_words: Collection[str]) -> list[str]:
    """The whole sentences in `reply` that hold no name or number.

    Args:
        common_words: Words that the texts write in lower case, and which so are no name at the start of a sentence.
    """
    lines = re.sub(r"(?m)^\W*\d+[.)]", "", reply.replace("*", "")).strip().splitlines()
    # A last line without its full stop was cut off, unless the writer uses none.
    if len(lines) > 1 and not any("." in line for line in lines):
        lines = [f"{line}." for line in lines]
    statements = []
    for sentence in (sentence for line in lines for sentence in re.findall(r"\w[^.!?]*[.!]", line)):
        if not re.fullmatch(r"(?:[^\W\d_]|[ ,'\u2019-])+[.!]", sentence):
            continue
        first, *others = words(sentence)
        has_name = any(not word.islower() and word != "I" for word in others) or not (
            first.lower() in OPENERS or first.lower() in common_words
        )
        if len(sentence.split()) in WORDS_IN_A_CONCEPT and first[0].isupper() and not has_name:
            statements.append(" ".join(sentence[:-1].split()) + ".")
    return list(dict.fromkeys(statements))


def restates_a_class(statement: str, classes: Iterable[str]) -> bool:
    """Whether `statement` says no more than a class's name, as "This is about technology." does for "Sci/Tech"."""
    content = set(words(statement.lower())) - FRAME
    for name in classes:
        stems = [word.removesuffix("s") for word in words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())]
        if all(any(_has_stem(word, stem) for stem in stems) for word in content):
            return True
    return False


def _has_stem(word: str, stem: str) -> bool:
    return word.startswith(stem) if len(stem) > 3 else word.removesuffix("s") == stem

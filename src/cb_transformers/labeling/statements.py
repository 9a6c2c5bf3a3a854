"""What makes a statement fit to be a concept: it is short, makes one claim, names nobody, and restates no class."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..clauses import WORD
from ..text import letter_words
from .scorers import CosineScorer

WORDS_IN_A_CONCEPT = range(2, 13)

ABOUT = "The text is about "

OPENERS = set(letter_words("a an he i it she someone something the there these they this we"))
# Words that say nothing of their own in "This is a negative review." or "The topic is related to sports."
FRAME = OPENERS | set(
    letter_words(
        "about and are article as category class comment describes description doing event experience feedback "
        "field focus happening has in is issue its kind label labelled message news not of on or overall related "
        "review reviews s sentence sentiment story text to tone topic tweet type very was were"
    )
)
# A bare verdict on the whole, as in "It is a great movie.", is a class of opinions by another name.
BARE_VERDICT = FRAME | set(
    letter_words(
        "absolutely all amazing awesome awful bad be been being best book can could couldn customer did didn "
        "disappointed disappointing disappointment do don enjoyable enjoyed evening everything excellent extremely "
        "fantastic film fine good great had happened happiness happy hated have horrible hotel just liked love "
        "loved m movie much my negative nice ok okay one perfect place pleasant pleased poor positive product "
        "quality quite rather really restaurant right satisfaction satisfied so t terrible thing time to too true "
        "truly unhappy unpleasant ve visit wonderful worst would wrong"
    )
) - {"story"}
# Model-written. Verdicts on nothing.
VERDICTS = (
    ("It was good.", "It was great.", "It was excellent.", "It was wonderful.", "I loved it."),
    ("It was bad.", "It was terrible.", "It was awful.", "It was disappointing.", "I hated it."),
)
EMPTY = (
    *(*VERDICTS[0], *VERDICTS[1], "It is the best.", "It is the worst.", "It is not good at all.", "What a shame."),
    *("It is a great place.", "It was a terrible experience.", "The film is great.", "I am very satisfied."),
    *("It was not like that.", "Something happened.", "I am not impressed.", "I do not like it."),
)
# The likeness from which a statement, in whatever language, says no more than a mix of those, or than a class's name.
RESTATING = 0.84
RIDGE = 0.02

SECOND_CLAIM = re.compile(
    r"[,;:，、；：،]|但|而且|并且|和|\b(?:and|but|or|because|und|aber|oder|weil|et|mais|ou|y|pero|e|ma|mas|maar|och|og|ale"
    r"|и|но|ve|ama)(?=\s)",
    re.I,
)


def parse_statements(reply: str, common_words: Collection[str]) -> list[str]:
    """The whole sentences in `reply` that make one claim, and hold no name or number.

    Args:
        common_words: In lower case, the words that are no names, however they are written.
    """
    lines = re.sub(r"(?m)^\W*\d+[.)]", "", reply.replace("*", "")).strip().splitlines()
    # A last line without its full stop was cut off, unless the writer uses none.
    if len(lines) > 1 and not any(re.search("[.。।]", line) for line in lines):
        lines = [f"{line}." for line in lines]
    sentences = (each for line in lines for each in re.findall(r"\w[^.!?。！？।]*[.!。！।]", line))
    return list(dict.fromkeys(filter(None, (as_statement(each, common_words) for each in sentences))))


def as_statement(sentence: str, common_words: Collection[str]) -> str | None:
    """`sentence` with a capital and a full stop, or None if it is unfit."""
    body = " ".join(sentence.split()).rstrip(".!,。！，।-–—… ")
    if len(WORD.findall(body)) not in WORDS_IN_A_CONCEPT or SECOND_CLAIM.search(body):
        return None
    if re.search(r"[\d_\"“”„?？<>()\[\]{}@#/\\&=|+$%.!]", body) or not body[0].isalpha() or body.isupper():
        return None
    if any(word != word.lower() and word.lower() not in (*OPENERS, *common_words) for word in letter_words(body)):
        return None
    return body[0].upper() + body[1:] + ("。" if re.match(r"[\u3040-\u9fff]", body[-1]) else ".")


def with_a_subject(statement: str) -> str:
    """An entailment model takes "It" for something in the text, and then misses the claim."""
    statement = re.sub(r"^It['’]s ", "It is ", statement)
    statement = re.sub(
        r"^(?:It|This) (?=is about |(?:ask|say|give|mention|describe|report)s )", "The text ", statement
    )
    return re.sub(r"^It (?!is an? |was an? )", "Something ", statement)


def topic_of(statement: str) -> str | None:
    """Without its article."""
    found = re.fullmatch(rf"{ABOUT}(?:an? |the )?(.*)\.", statement)
    return found and found[1]


def name_parts(name: str) -> list[list[str]]:
    """The words of a class's name, in lower case, for each of its alternatives: "Sci/Tech" has two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("_", " ").lower()
    return [words for part in re.split(r"[/&,]| and | or ", spaced) if (words := letter_words(part))]


def restates_a_class(statement: str, classes: Iterable[str]) -> bool:
    """Whether `statement` says a class's name and no more, as "This is about technology." does for "Sci/Tech".

    One that says a part of a name does not: "It is about a card." leaves "card_arrival" open.
    """
    content = set(letter_words(statement.lower())) - FRAME
    for parts in map(name_parts, classes):
        stems = [[word.removesuffix("s") for word in part if word not in FRAME] for part in parts]
        said = {stem for part in stems for stem in part if any(_has_stem(word, stem) for word in content)}
        if all(any(_has_stem(word, stem) for stem in said) for word in content) and any(map(said.issuperset, stems)):
            return True
    return not content


def _has_stem(word: str, stem: str) -> bool:
    return word.startswith(stem) if len(stem) > 3 else word.removesuffix("s") == stem


def say_too_little(statements: Sequence[str], classes: Sequence[str], embedder: CosineScorer) -> NDArray[np.bool_]:
    """Which of `statements` restate a class or are bare verdicts, by their words or by their meaning."""
    names = [" ".join(part) for name in classes for part in name_parts(name)]
    contents = [" ".join(word for word in letter_words(each) if word.lower() not in FRAME) for each in statements]
    to_empty, among_empty = embedder.likeness(statements, EMPTY), embedder.likeness(EMPTY) + RIDGE * np.eye(len(EMPTY))
    is_mix = (np.linalg.solve(among_empty, to_empty.T).T * to_empty).sum(1) >= RESTATING**2
    to_names = np.maximum(
        embedder.likeness(contents, names or [""]),
        embedder.likeness(statements, [f"It is {each}." for each in names or [""]]),
    )
    # A part of a long name is close to the whole in meaning, and is judged by its words alone.
    is_part = [any(set(letter_words(each.lower())) < set(name.split()) for name in names) for each in contents]
    by_words = [
        restates_a_class(each, classes) or set(letter_words(each.lower())) <= BARE_VERDICT for each in statements
    ]
    return np.array(by_words) | is_mix | ((to_names.max(1) >= RESTATING) & ~np.array(is_part))

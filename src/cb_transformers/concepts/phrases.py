"""The words and phrases of an English caption that could name a concept."""

import re
from collections import Counter
from collections.abc import Iterable

from ..data.attribute_names import class_name
from .statements import words

LONGEST_PHRASE = 3
# A phrase is a run of other words, so what is left is mostly a noun with the words that describe it.
BREAKS = set(
    words(
        "a about above across against all almost along also although among an and another any are around as at away "
        "be because been behind being below beneath beside between both but by can could do does down each either "
        "except few for from had has have having he her here him his how however i if in including inside into is it "
        "its itself just like likely may might more most mostly much near nearby next no not of off on one only onto "
        "or other others our out outside over overall own perhaps possibly predominantly primarily quite rather "
        "really s same several she slightly so some something somewhat such than that the their them there these they "
        "this those three through throughout to too toward towards two under up upon various very was we well were "
        "what when where whereas which while who whose will with within without would you "
        # What captions say of the picture, and not of what is in it.
        "adding appear appearance appears background camera captures center central centre characterized color "
        "coloration colored coloring colors colour coloured colours compared comparison composed consists contains "
        "covered creating depicted depicts detail details displaying elements facing feature features featuring "
        "filled focus foreground frame giving image includes indicating kind left located look looking looks made "
        "main mix part parts photo photograph picture placed positioned prominent proportion relative rest right "
        "scene see seems seen set setting showcasing showing shown shows side situated subject suggesting suggests "
        "surrounded surrounding surroundings type typical variety view viewer visible way"
    )
)
NEGATIONS = {"no", "not", "without"}


def caption_phrases(caption: str) -> list[str]:
    """Each run of content words, and its endings: "long black bill" gives "black bill" and "bill" too."""
    phrases, negated = [], False
    run: list[str] = []
    for token in [*re.findall(r"[^\W\d_]+(?:-[^\W\d_]+)*|[^\s\ufffd]", caption.lower()), "."]:
        if len(token) > 1 and token not in BREAKS:
            run.append(token)
            continue
        if not negated:
            phrases += [" ".join(run[-length:]) for length in range(min(len(run), LONGEST_PHRASE), 0, -1)]
        negated, run = token in NEGATIONS or (negated and not run and token.isalpha()), []
    return list(dict.fromkeys(phrases))


class ClassNames:
    """Says whether a phrase holds a class's name, is part of one or ends as one does, and so would explain nothing."""

    def __init__(self, classes: Iterable[str]) -> None:
        names = list(filter(None, (_stems(class_name(name)) for name in classes)))
        self._names = list(map(set, names))
        # "Albatross" names a few of many birds. "Leaf" names nothing among "healthy leaf" and "spotted leaf".
        self._kinds = {kind for kind, count in Counter(name[-1] for name in names).items() if count <= len(names) / 2}

    def restated_by(self, phrase: str) -> bool:
        stems = _stems(phrase)
        if self._kinds.intersection(stems[-1:]):
            return True
        return any(name <= set(stems) or set(stems) <= name for name in self._names)


def _stems(text: str) -> list[str]:
    return [re.sub(r"(?<=..)(ves|ies|es|[sefy])$", "", word) for word in words(text.lower())]

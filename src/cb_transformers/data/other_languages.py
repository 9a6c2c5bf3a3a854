"""Short texts in languages that a model was not trained on."""

import random
from collections.abc import Collection, Sequence
from importlib.resources import files

import yaml

from ..clauses import WORD

VARIANTS = 6


def foreign_texts(known: Collection[str], own_texts: Sequence[str]) -> list[str]:
    """Most have a word or two of `own_texts` put in, as a real one has loanwords: those alone make no text legible."""
    by_language = yaml.load(files(__package__).joinpath("other_languages.yaml").read_bytes(), yaml.CBaseLoader)
    own_words = [word for text in own_texts for word in WORD.findall(text) if len(word) > 4] or [""]
    generator, texts = random.Random(0), []
    for sentence in (each for code, sentences in by_language.items() if code not in known for each in sentences):
        for variant in range(VARIANTS):
            words = sentence.split()
            for word in generator.choices(own_words, k=variant % 3):
                words.insert(generator.randint(0, len(words)), word)
            texts.append(" ".join(words))
    return texts

"""Which languages texts are in, and the default models that read those."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from py3langid.langid import MODEL_FILE, LanguageIdentifier

SAMPLED_TEXTS, SAMPLED_CHARACTERS = 1000, 500
LEAST_CONFIDENCE = 0.5
# English tables have a few texts that are, or look like, something else.
LEAST_FOREIGN_SHARE = 0.1


class Models(NamedTuple):
    """Hub names. The `embedder` is also the text classifier's backbone."""

    embedder: str
    scorer: str
    quick_scorer: str


ENGLISH = Models(
    "sentence-transformers/all-MiniLM-L6-v2",
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
    "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33",
)
MULTILINGUAL = Models(
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli",
    "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli",
)


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True, min_confidence=LEAST_CONFIDENCE)


def language_of(text: str) -> str | None:
    """Its ISO code, or None if that is not clear."""
    code = _identifier().classify(text[:SAMPLED_CHARACTERS])[0]
    return None if code in ("und", "zxx") else code


def main_languages(texts: Sequence[str]) -> list[str]:
    """Commonest first. Others than English count only if together they are not rare."""
    sample = texts[:: len(texts) // SAMPLED_TEXTS + 1]
    counts = Counter(filter(None, map(language_of, sample)))
    if counts.total() - counts["en"] <= LEAST_FOREIGN_SHARE * len(sample):
        return ["en"]
    most = max(count for code, count in counts.items() if code != "en")
    return [code for code, count in counts.most_common() if count >= LEAST_FOREIGN_SHARE * most]


def foreign_languages(texts: Sequence[str]) -> list[str]:
    return [code for code in main_languages(texts) if code != "en"]


def models_for(texts: Sequence[str], phrases: Sequence[str] = ()) -> Models:
    """Those that read `texts`, and also `phrases`, each of which may be too short to tell its language."""
    return MULTILINGUAL if foreign_languages(texts) or foreign_languages([" ".join(phrases)]) else ENGLISH

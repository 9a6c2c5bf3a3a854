"""`explain`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel

from ..concepts.picture_embeddings import BATCH_SIZE, PictureEmbedder
from ..data.chats import Conversation, as_conversation, chat_columns, read_conversations, template_keywords
from ..data.columns import checked_texts, read_texts
from ..data.pictures import Pictures
from ..data.replies import encode_conversation
from ..data.tokens import choose_tokenizer, plain_tokens
from ..models.intervention import Intervention
from .decisions import Decider, Explanation
from .pages import Block, Heading, Showable, shortened
from .reading import (
    as_pictures,
    concept_model,
    read_embeddings,
    read_text_runs,
    reads_pictures,
    shown_pictures,
    writes_text,
)
from .streaming import Prompt, prompt_tokens
from .token_explanations import TokenExplanation, explain_tokens
from .words import heaviest, word_scores

SHOWN_IN_A_NOTEBOOK = 50


class Explanations(Showable, list):
    """A list of explanations, which shows as they do."""

    title = "Explanations"

    def to_dict(self) -> dict[str, Any]:
        return {"explanations": [each.to_dict() for each in self]}

    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for each in self:
            if isinstance(each, TokenExplanation):
                blocks.append(Heading(shortened("".join(token.text for token in each.tokens).strip(), 80)))
            blocks += each.blocks()
        return blocks

    def _repr_html_(self) -> str:
        if len(self) <= SHOWN_IN_A_NOTEBOOK:
            return super()._repr_html_()
        rest = f"<p>And {len(self) - SHOWN_IN_A_NOTEBOOK:,} more.</p>"
        return Explanations(self[:SHOWN_IN_A_NOTEBOOK])._repr_html_() + rest


def explain(
    model: PreTrainedModel,
    inputs: Any,
    *,
    processing_class: Any = None,
    intervene: Intervention | None = None,
    top: int | None = 5,
    label: str | int | None = None,
    against: str | int | None = None,
    words: bool | None = None,
    prompt: Prompt | None = None,
    **template_kwargs: Any,
) -> Any:
    """Say which concepts decided. One input gives one explanation, and several give a list of them.

    Either prints as text, shows as HTML in a notebook, and has `to_dict()` and `save_html(path)`.

    Args:
        inputs: A text, a picture or its path; a sequence, array or Series of them; or a data set with the column
            `text` or `image`. A language model also takes conversations, or the token ids that `generate` returned.
        intervene: As in `forward`. For generated text, pass what `generate` was given.
        top: The most concepts to list, or None for all.
        label: Classifiers: the class to explain, by default the likeliest.
        against: Classifiers: explain why `label` and not this class, by the difference of their logits.
        words: Text classifier: whether to find the words that raised each concept, which takes twelve backward
            passes for each. By default, only for a single text.
        prompt: Language model: what came before each text. It is read, but not explained.
        **template_kwargs: Language model: the chat template's keywords, as `stream` was given them.
    """
    model = concept_model(model, "explain", processing_class)
    tokenizer = choose_tokenizer(model, processing_class) if writes_text(model) else None
    known = {} if tokenizer is None else template_keywords(tokenizer, template_kwargs)
    if unknown := [name for name in template_kwargs if name not in known]:
        raise TypeError(f"`{unknown[0]}` is no argument of `explain`, and no chat template of this model reads it.")
    if writes_text(model):
        inputs = _as_lists(inputs)
    elif getattr(inputs, "ndim", None) == 1:
        inputs = inputs.tolist()
    is_single = not isinstance(inputs, Dataset | Sequence) or isinstance(inputs, str | bytes)
    if writes_text(model) and isinstance(inputs, list) and inputs:
        is_single = isinstance(inputs[0], Mapping | int)
    rows = [inputs] if is_single else inputs

    unused: dict[str, object] = {"label": label, "against": against} if writes_text(model) else {"prompt": prompt}
    if writes_text(model) or reads_pictures(model):
        unused["words"] = words or None
    if given := [name for name, value in unused.items() if value is not None]:
        raise ValueError(f"`{given[0]}` does not apply to a {type(model).__name__}.")

    if not len(rows):
        return Explanations()
    found: Iterator[Any]
    if reads_pictures(model):
        pictures = Pictures(rows) if isinstance(rows, Dataset) else as_pictures(rows)
        found = explain_pictures(Decider(model, top, label, against), pictures, intervene)
    elif writes_text(model):
        if isinstance(rows, Dataset):
            rows = read_conversations(rows) if chat_columns(rows.column_names) else read_texts(rows, "text")
        found = _explain_generated(model, tokenizer, rows, prompt, intervene, top, template_kwargs)
    else:
        texts = read_texts(rows, "text") if isinstance(rows, Dataset) else checked_texts(rows, "`inputs`")
        decider, with_words = Decider(model, top, label, against), is_single if words is None else words
        found = explain_texts(decider, texts, intervene, with_words, processing_class)
    explanations = Explanations(found)
    return explanations[0] if is_single else explanations


def _as_lists(value: Any) -> Any:
    """With lists for tensors, arrays and Series at any depth: pandas keeps a row's messages in an array too."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _as_lists(each) for key, each in value.items()}
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def explain_texts(
    decider: Decider, texts: Sequence[str], intervene: Intervention | None, words: bool, tokenizer: Any = None
) -> Iterator[Explanation]:
    model, rule, done = decider.model, decider.rule(intervene, len(texts)), 0
    for reading in read_text_runs(model, texts, tokenizer):
        rows = slice(done, done := done + len(reading.concepts))
        for text, explanation in zip(texts[rows], decider.decide(reading, rule[rows]), strict=True):
            explanation.subject = text
            # The words of a concept that was set had no say.
            read = [each for each in explanation.concepts if each.name not in (explanation.intervened or ())]
            if words and read:
                indices = [decider.names.index(each.name) for each in read]
                scores = word_scores(model, choose_tokenizer(model, tokenizer), text, indices)
                for each, scored in zip(read, scores, strict=True):
                    each.words = heaviest(scored)
            yield explanation


def explain_pictures(
    decider: Decider, pictures: Pictures, intervene: Intervention | None, skip: Any = None
) -> Iterator[Explanation | None]:
    """With `skip`, a picture that cannot be read gives None, and its error is passed to that function."""
    embedder, shown = PictureEmbedder.of(decider.model), shown_pictures(pictures)
    rule = decider.rule(intervene, len(pictures))
    for start in range(0, len(pictures), BATCH_SIZE):
        rows, opened, found = range(start, min(start + BATCH_SIZE, len(pictures))), {}, {}
        for row in rows:
            try:
                opened[row] = embedder.pixels(pictures.open(row))
            except ValueError as error:
                if skip is None:
                    raise
                skip(error)
        if opened:
            reading = read_embeddings(decider.model, embedder.compute(opened.values()))
            found = dict(zip(opened, decider.decide(reading, rule[list(opened)]), strict=True))
        for row, explanation in found.items():
            explanation.subject = shown[row]
        yield from map(found.get, rows)


def _explain_generated(
    model: PreTrainedModel,
    tokenizer: Any,
    rows: Sequence[Any],
    prompt: Prompt | None,
    intervene: Intervention | None,
    top: int | None,
    keywords: dict[str, Any],
) -> Iterator[TokenExplanation]:
    rule = model.encode_intervention(intervene, len(rows))
    opening = prompt_tokens(model, tokenizer, prompt or "", **keywords)
    for index, row in enumerate(rows):
        if isinstance(row, str):
            ids, start = opening + plain_tokens(tokenizer, row), len(opening)
        elif isinstance(row, list) and all(isinstance(token, int) for token in row):
            ids = _without_padding(row, tokenizer)
            # `generate` may have been given the prompt as the tokenizer alone encodes it.
            openings = [opening, tokenizer(prompt)["input_ids"]] if prompt and isinstance(prompt, str) else [opening]
            start = next((len(each) for each in openings if ids[: len(each)] == each), 0 if prompt else 1)
            if prompt and not start:
                raise ValueError(f"The tokens in row {index} of `inputs` do not start with those of `prompt`.")
        else:
            ids, start = _conversation_tokens(tokenizer, row, index, keywords)
            if prompt:
                raise ValueError("`prompt` does not apply to a conversation, which holds its own.")
        yield explain_tokens(model, tokenizer, ids, start, rule[index : index + 1], top)


def _conversation_tokens(tokenizer: Any, row: Any, index: int, keywords: dict[str, Any]) -> tuple[list[int], int]:
    """And where the first reply starts."""
    try:
        chat = row if isinstance(row, Conversation) else as_conversation(row)
        ids, learned = encode_conversation(tokenizer, chat._replace(keywords={**chat.keywords, **keywords}))
    except ValueError as error:
        raise ValueError(f"Row {index} of `inputs`, read as a conversation: {error}") from error
    return ids, learned.index(True) if any(learned) else len(ids)


def _without_padding(ids: list[int], tokenizer: Any) -> list[int]:
    """The padding token is often the start token or the end token too, and then one of it stays."""
    padding = tokenizer.pad_token_id
    text = [place for place, token in enumerate(ids) if token != padding] or [0]
    before = padding == tokenizer.bos_token_id and tokenizer("")["input_ids"] == [padding]
    return ids[max(0, text[0] - before) : text[-1] + 1 + (padding == tokenizer.eos_token_id)]

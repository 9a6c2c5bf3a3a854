"""The language model from descriptions alone: a chat model writes the examples, and the backbone stays frozen."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.sources import Source
from ..data.table import TableFormat, refuse_options
from ..data.tokens import plain_tokens
from ..files import write_whole
from ..fitting.frozen import ConceptFitter, Row
from ..fitting.pushes import Lesson, train_pushes
from ..labeling.chat import DEFAULT_WRITER, Chat, LoadedChatModel
from ..labeling.examples import FEWEST_EXAMPLES, HAS_IT, LACKS_IT, REPLY_TOKENS, Example, write_examples
from ..labeling.languages import models_for
from ..labeling.replies import REQUESTS, ReplyJudge
from ..pretrained import CBLLMForCausalLM
from ..reports.replies import ConceptTrial, request_tokens
from ..text import printable
from .base import Fitted
from .frozen import FrozenSetup, due_concepts, note_sources
from .options import TrainOptions
from .text import choose_scorer, given_writer

logger = logging.get_logger(f"transformers.{__name__}")


EXAMPLES, WRITTEN_BY = "examples.jsonl", "model-written by"
# Half of them choose the strengths, and half give the figures.
HELD_OUT_REQUESTS = 32
WRITING_BATCH_SIZE = 64
LEGEND = "A reply is good if the scorer finds the concept in it, it is about its request, and it does not harp."


class DescribedSetup(FrozenSetup):
    own_options = ("writer", "scorer", "endpoint", "start_from")
    reason = "there is no data"
    default_backbone = DEFAULT_WRITER

    @classmethod
    def read(cls, source: Source | None, options: TrainOptions, splits: Sequence[str] = ()) -> Dataset:
        unused = [each.name for each in fields(TableFormat) if each.name != "encoding"]
        unused += ["eval", "eval_split"] + ["recipe"] * (options.recipe != "frozen")
        refuse_options(options.given(*unused), cls.reason)
        if options.concepts is None:
            raise ValueError("Give DATA to learn from, or `concepts` with a description of each.")
        return Dataset.from_dict({"text": REQUESTS})

    def parse(self, stored: Dataset) -> Dataset:
        return stored

    def split(self) -> tuple[Dataset, Dataset]:
        return self.rows.take(count := len(self.rows) - HELD_OUT_REQUESTS), self.rows.skip(count)

    def fit(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet, out: Path) -> Fitted:
        if (out / EXAMPLES).exists() and WRITTEN_BY.encode() not in (out / EXAMPLES).read_bytes():
            raise FileExistsError(f"The examples would replace your own {out / EXAMPLES}. Choose another `out`.")
        options, model = self.options, self.build(concepts)
        if model.processing_class.chat_template is None:
            raise ValueError("Without DATA the backbone must be a chat model, and this one has no chat template.")
        model.config.trained_on_chats = True
        itself = LoadedChatModel(model, WRITING_BATCH_SIZE)
        writer = given_writer(options, self.device) or itself
        models = models_for(REQUESTS, concepts.descriptions)
        judge = ReplyJudge(choose_scorer(options, self.device, models, strong=True, writer=writer))
        held_out, summary, figures = list((validation or rows)["text"]), [LEGEND], {}
        fitter = ConceptFitter(model, few=True)

        due = due_concepts(model, concepts)
        saved = _earlier_examples(options.start_from, [model.config.concept_names[each] for each in due])
        for nth, index in enumerate(due, 1):
            trial = ConceptTrial(model, judge, index)
            logger.info(f"Concept {nth} of {len(due)}: {printable(trial.statement)}")
            examples = write_examples(writer, judge, trial.statement, list(rows["text"]))
            saved += [_as_line(trial.name, each, writer) for each in examples]
            write_whole(out / EXAMPLES, "".join(saved).encode(errors="backslashreplace"))
            having, lacking = ([each for each in examples if each.used_as == use] for use in (HAS_IT, LACKS_IT))
            if min(len(having), len(lacking)) < FEWEST_EXAMPLES:
                summary.append(_untrained(trial.name, len(having), len(lacking), out))
                logger.warning(summary[-1].strip())
                continue
            _teach(fitter, index, having, lacking, options.seed)
            trial.calibrate(held_out[::2])
            comparison = trial.compare(held_out[1::2], itself)
            summary += comparison.lines(trial.name)
            sentence = f"With a system prompt in its place, {comparison.prompted.mean():.2f}. {LEGEND}"
            figures[f"good replies: {trial.name}"] = {"value": float(comparison.steered.mean()), "sentence": sentence}

        if due and not figures:
            raise ValueError(" ".join(line.strip() for line in summary[1:]))
        if not due:
            raise ValueError(f"{options.start_from} has all these concepts already, in the same words.")
        note_sources(model, [f"{judge.scorer.description}, on replies that {writer.public_name} wrote"])
        model.record_figures(figures, f"{len(held_out[1::2])} held-out requests")
        return Fitted(model, summary)


def _teach(fitter: ConceptFitter, concept: int, having: list[Example], lacking: list[Example], seed: int) -> None:
    """Raised, it writes the concept unasked. Lowered, it replies as if it had not been asked for the concept."""
    model, replies = fitter.model, {each.request: each.reply for each in lacking}
    rows = [_row(model, each.request, each.reply) for each in having]
    texts = fitter.fit(concept, rows, [_row(model, request, reply) for request, reply in replies.items()])
    plain = dict(zip(replies, texts, strict=True))
    resisting = [
        Lesson(_row(model, each.asked, replies[each.request]), plain[each.request].last_states) for each in having
    ]
    train_pushes(model, concept, list(map(Lesson, rows)), resisting, seed)


def _row(model: CBLLMForCausalLM, message: str, reply: str) -> Row:
    prompt, tokens = request_tokens(model, message), plain_tokens(model.processing_class, reply)[:REPLY_TOKENS]
    return {"input_ids": prompt + tokens, "labels": [-100] * len(prompt) + tokens}


def _as_line(concept: str, example: Example, writer: Chat) -> str:
    row = {"concept": concept, **example._asdict(), "source": f"{WRITTEN_BY} {writer.public_name}"}
    return json.dumps(row, ensure_ascii=False) + "\n"


def _earlier_examples(folder: Any, refitted: list[str]) -> list[str]:
    with suppress(FileNotFoundError, TypeError), open(Path(folder, EXAMPLES), encoding="utf-8") as lines:
        return [line for line in lines if line.strip() and json.loads(line)["concept"] not in refitted]
    return []


def _untrained(name: str, having: int, lacking: int, out: Path) -> str:
    return (
        f"\n{printable(name)} was not trained: the scorer confirmed {having} examples with it and {lacking} without, "
        f"and {FEWEST_EXAMPLES} of each are needed. Read {out / EXAMPLES}; then reword it, or name a stronger "
        "`writer` or `scorer`."
    )

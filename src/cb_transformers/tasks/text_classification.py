"""CB-LLM's text classifier."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ..concepts import ConceptSet
from ..data.batches import Batches, Collator
from ..data.clause_labels import clause_names, read_clause_labels, with_clause_inputs
from ..data.columns import checked_text, checked_texts, read_texts
from ..data.corrections import Correction
from ..data.joined_rows import with_joined_rows, without_joined_rows
from ..data.labeled import without_empty_rows
from ..data.loading import ANY_SPLIT, read_data
from ..data.other_languages import foreign_texts
from ..data.rows import column_tensor, sample_rows, token_inputs, tokenize, with_array
from ..data.sources import Source, source_name
from ..data.table import LABEL_NAMES, Table, TableFormat
from ..data.tokens import choose_max_length, encode_texts, special_frame
from ..fitting.legibility import fit_legibility
from ..fitting.reader import calibrate_reader
from ..fitting.sparse_head import DEFAULT_PENALTY
from ..fitting.statistics import fix_standardization
from ..labeling.languages import language_of, main_languages
from ..labeling.scorers import automatic_concept_scorer
from ..modeling.pipelines import ConceptTextClassificationPipeline
from ..pretrained import CBLLMForSequenceClassification
from ..pretrained.backbones import evaluating
from ..reports.audit import Audit
from ..reports.audit_classifier import Rows
from ..reports.audit_reasons import measure_reasons
from ..reports.decisions import Decider, Evidence, Explanation, Reading
from ..reports.evidence import evidence_at
from ..reports.onnx import write_onnx
from ..reports.review import questions
from ..reports.trials import Trial
from ..reports.words import add_words
from ..text import counted, fold, printable
from .arguments import CBTrainingArguments
from .classification import ClassifierRecipe, ClassifierTask
from .reviewing import review_rows
from .text import TEXT_ARGUMENTS, TextRecipe
from .text_setup import TextClassifierSetup
from .token_states import TokenStates

STANDARDIZATION_ROWS, READER_ROWS, CHECKED_ROWS = 256, 3000, 1000
# A batch keeps all of its windows in memory for the backward pass.
TRAINING_WINDOWS = 4

# Texts are sorted by length within runs of this many, so that the first results come soon.
SORTED_RUN = 2048
BATCH_TOKENS = 2048


class TextClassifierRecipe(TextRecipe, ClassifierRecipe):
    task: "TextClassificationTask"
    own_arguments = (*ClassifierRecipe.own_arguments, *TEXT_ARGUMENTS)
    # From MiniLM-L6 through the usual 2e-5 and 1e-5 of BERT and RoBERTa.
    learning_rate_curve = (11e6, 0.75)
    peft_task_type = "SEQ_CLS"
    defaults = ClassifierRecipe.defaults | {"concept_loss_weight": 4.0}
    how_to_label = "Add them with `score_clauses`, or in columns named after the concepts."

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        super().__init__(task, args)
        config = self.model.config
        if config.reads_tokens or (config.max_windows or 1) > 1:  # the model itself splits the rows that we prepare
            config.update({"max_seq_length": self.max_length, "window_frame": special_frame(self.tokenizer)})

    @classmethod
    def schedule(cls, *settings: Any) -> dict[str, Any]:  # type: ignore[override]
        grouped = {"train_sampling_strategy": "group_by_length"}
        return ClassifierRecipe.schedule(*settings) | super().schedule(*settings) | grouped

    def encode(self, data: Dataset) -> Dataset:
        length = self.model.config.tokens_read(self.max_length, TRAINING_WINDOWS)
        return tokenize(data, self.tokenizer, self.args.text_column, length)

    def prepare_training(self, data: Dataset) -> Dataset:
        rows, config = super().prepare_training(data), self.model.config
        if not config.reads_tokens or not clause_names(data) or "input_ids" in data.column_names:
            return rows
        labeled = read_clause_labels(data, config.concept_names)
        rows = with_clause_inputs(rows, read_texts(data, self.args.text_column), labeled, self.tokenizer)
        return with_joined_rows(rows, config.window_frame, self.max_length, self.args.seed)

    def term_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        known = {"clause": batch["clause_scores"].isfinite().sum()} if "clause_scores" in batch else {}
        return super().term_counts(batch) | known

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        if step > 0:
            return
        with evaluating(self.model):
            if self.supervises:
                self._start_concepts(rows)
            if not self.model.bottleneck.fitted:
                batches = self._batches(rows, STANDARDIZATION_ROWS, "Measuring states")
                encoded = (self.model.encode(**token_inputs(batch)) for batch in batches)
                states = torch.cat([states[mask.to(states.device)] for states, mask, _ in encoded])
                fix_standardization(self.model.bottleneck, states.mean(0), states.var(0, correction=0))

    def _start_concepts(self, rows: Dataset) -> None:
        """Start each untrained concept at its prior, which a bias would take hundreds of steps to learn."""
        bottleneck = self.model.bottleneck
        untrained = ~bottleneck.reader.weight.any(1) | (bottleneck.fitted == 0)
        bottleneck.reader.bias[untrained] = self._prior(rows).logit(eps=0.01).to(bottleneck.kept)[untrained]

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        rows = without_joined_rows(rows)
        if self.model.config.reads_tokens:
            self.task.fit_languages(sample_rows(rows, CHECKED_ROWS))
        if self.fits_head and self.supervises and self.model.config.reads_tokens:
            labeled = sample_rows(
                rows.select(self.known_concept_targets(rows)[1].any(1).nonzero()[:, 0].tolist()), READER_ROWS
            )
            logits = self.task.read(labeled).concept_logits
            assert logits is not None
            calibrate_reader(self.model.bottleneck.reader, logits, column_tensor(labeled, "concept_labels"))
        super().finish(rows, validation)


class PublishedTextClassifierRecipe(TextClassifierRecipe):
    """Corrected cosines train the backbone and the concept layer; the class loss trains the head alone."""

    defaults = {"concept_loss_weight": 1.0, "elastic_net_weight": DEFAULT_PENALTY}
    # The loss ignores scale, so steps as large as a sigmoid's would only shake the layer.
    learning_rate_factors = {"reader": 0.3, "refiner": 0.1}

    def prepare_training(self, data: Dataset) -> Dataset:
        own_class = self._own_class()
        rows = super().prepare_training(data)
        scores = column_tensor(rows, "concept_labels").numpy()
        if np.isnan(scores).all() and self.args.concept_loss_weight:
            descriptions = ConceptSet(self.model.config.concepts).descriptions
            scorer = automatic_concept_scorer(self.args.device)
            scores = scorer.score(read_texts(data, self.args.text_column), descriptions, np.isnan(scores))
        # ACC: a score stands only if its concept is listed under the text's true class.
        labels = column_tensor(rows, "labels").numpy()
        listed = labels @ own_class > 0 if labels.ndim == 2 else own_class[labels]
        return with_array(rows.remove_columns("concept_labels"), "concept_labels", np.where(listed, scores, 0))

    def _sources_of_labels(self, data: Dataset) -> list[str]:
        given = super()._sources_of_labels(data) or [automatic_concept_scorer(self.args.device).description]
        return [*given, "each text's class, which set the other classes' concepts to 0"]

    def _own_class(self) -> NDArray[np.bool_]:
        """`(labels, concepts)`: whether the concept is listed under the label."""
        config = self.model.config
        labels = list(map(fold, config.class_names))
        classes = [set(map(fold, concept.classes)) for concept in config.concepts]
        own_class = np.array([[label in listed for listed in classes] for label in labels])
        if not (is_listed := own_class.any(0)).all():
            index = is_listed.argmin()
            raise ValueError(
                f"The published recipe needs every concept listed under a class, and {config.concept_names[index]!r} "
                f"is under none of {config.class_names}. Give them as a mapping from class to list."
            )
        return own_class

    def term_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        counts = super().term_counts(batch)
        if "concept_labels" in batch:
            counts["concept"] = (batch["concept_labels"] > 0).any(-1).sum()
        return counts

    def _start_concepts(self, rows: Dataset) -> None:
        """These concepts are no probabilities, so they have no prior to start from."""


class TextClassificationTask(ClassifierTask):
    description = "a text classifier"
    model: CBLLMForSequenceClassification
    model_class = CBLLMForSequenceClassification
    setup_class = TextClassifierSetup
    recipes = {"default": TextClassifierRecipe, "published": PublishedTextClassifierRecipe}
    app_page = "text"
    pipeline_class = ConceptTextClassificationPipeline
    finds_words = True

    @property
    def _length(self) -> int:
        return self.model.config.tokens_read(choose_max_length(self.model, self.tokenizer))

    def encode(self, data: Dataset, column: str) -> Dataset:
        return tokenize(data, self.tokenizer, column, self._length)

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return encode_texts(self.tokenizer, texts, self._length)[0]

    @cached_property
    def states(self) -> TokenStates:
        return TokenStates(self.model)

    def batches(self, rows: Dataset | list[dict[str, Any]]) -> Batches:
        collator = Collator(self.tokenizer.pad_token_id or 0)
        return Batches(rows, collator, most_rows=self.batch_size, most_tokens=BATCH_TOKENS)

    def read(self, rows: Dataset | list[dict[str, Any]]) -> Reading:
        model, batches = self.model, self.batches(rows)
        with evaluating(model):
            found = [model.bottleneck.read(*encoded)[1:] for encoded in self.states.of(batches)]
            logits, peaks, states, plain_logits = (
                None if parts[0] is None else batches.in_order(parts) for parts in zip(*found, strict=True)
            )
            assert states is not None
            return Reading(model.bottleneck.activate(logits), states, logits, None, plain_logits, peaks)

    def _read_runs(self, texts: Sequence[str]) -> Iterator[tuple[Reading, list[list[int]]]]:
        for start in range(0, len(texts), SORTED_RUN):
            tokens, cut = encode_texts(self.tokenizer, texts[start : start + SORTED_RUN], self._length)
            if [] in tokens:
                raise ValueError(f"The text {texts[start + tokens.index([])]!r:.40} has no tokens.")
            yield self.read([{"input_ids": ids} for ids in tokens])._replace(cut=cut), tokens

    def read_data(self, data: Dataset, column: str) -> Reading:
        return self.read_inputs(read_texts(data, column))

    def read_inputs(self, texts: Sequence[str]) -> Reading:
        return Reading.joined(reading for reading, _ in self._read_runs(texts))

    def trial(self, given: str, top: int) -> Trial:
        [(reading, [ids])] = self._read_runs([checked_text(given, "The text")])
        trial = Trial(Decider(self.model, top), reading, given)
        if reading.peaks is not None:
            found = evidence_at(self.tokenizer, given, len(ids), reading.peaks[0].tolist())
            trial.evidence = dict(zip(trial.decider.names, found, strict=True))
        add_words(self.model, self.tokenizer, given, reasons := trial.explain().concepts)
        trial.words = {each.name: each.words for each in reasons}
        return trial

    def evidence(self, text: str, peak: int) -> Evidence:
        return evidence_at(self.tokenizer, text, len(self.token_ids([text])[0]), [peak])[0]

    def questions(self, reading: Reading) -> Iterator[tuple[int, int]]:
        return questions(self.model, reading)

    def hint(self, text: str, reading: Reading, row: int, concept: int) -> str:
        return "" if reading.peaks is None else self.evidence(text, int(reading.peaks[row, concept])).text

    def review(self, texts: list[str], count: int, earlier: list[Correction]) -> list[dict[str, str]]:
        return review_rows(self, texts, count, earlier)

    def load_inputs(self, source: Source, form: TableFormat) -> tuple[list[str], Any]:
        config, splits = self.model.config, form.splits(["train", *ANY_SPLIT])
        if not isinstance(table := read_data(source, self._with_trained_columns(form), splits, labeled=False), Table):
            raise ValueError(f"The model reads texts, and {source_name(source)} holds none.")
        usual = config.class_names if config.is_regression else LABEL_NAMES
        if form.label_column or (not config.teacher and any(table.find(name) is not None for name in usual)):
            rows = self.load_rows(source, form, splits, None)
            return read_texts(rows, "text"), self.class_labels(rows, "label")
        columns = table.text_columns(self._with_trained_columns(form).text_columns)
        return without_empty_rows(table, columns).texts(columns), None

    def concepts_to_fit(self, reading: Reading) -> Tensor:
        with evaluating(bottleneck := self.model.bottleneck):
            bottleneck.fit_activations(reading.concept_logits)
            return bottleneck.activate(reading.concept_logits)

    @torch.no_grad()
    def fit_languages(self, rows: Dataset) -> None:
        """Teach the model to read no concept in a language that `rows` are not in."""
        bottleneck = self.model.bottleneck
        texts = self.tokenizer.batch_decode(list(rows["input_ids"]), skip_special_tokens=True)
        known = self.model.config.languages = main_languages(texts)
        tokens = self.token_ids(foreign_texts(known, texts))
        rows = rows.select([row for row, code in enumerate(map(language_of, texts)) if code in (*known, None)])
        states = (self.read(each).states for each in (rows, [{"input_ids": ids} for ids in tokens if ids]))
        bottleneck.legibility.copy_(fit_legibility(*map(bottleneck.standardize, states)))

    def explanations(self, decider: Decider, inputs: Any, intervene: Any, words: bool) -> Iterator[Explanation]:
        texts = read_texts(inputs, "text") if isinstance(inputs, Dataset) else checked_texts(inputs, "`inputs`")
        rule, done = decider.rule(intervene, len(texts)), 0
        places = {name: place for place, name in enumerate(decider.names)}
        for reading, tokens in self._read_runs(texts):
            rows = slice(done, done := done + len(tokens))
            peaks = None if reading.peaks is None else reading.peaks.cpu().numpy()
            for row, (text, explanation) in enumerate(
                zip(texts[rows], decider.decide(reading, rule[rows]), strict=True)
            ):
                explanation.subject = text
                # The text had no say in a concept that was set.
                read = [each for each in explanation.concepts if each.name not in (explanation.intervened or ())]
                if read and peaks is not None:
                    at = [peaks[row, places[each.name]] for each in read]
                    for each, evidence in zip(
                        read, evidence_at(self.tokenizer, text, len(tokens[row]), at), strict=True
                    ):
                        each.evidence = evidence
                if read and words:
                    add_words(self.model, self.tokenizer, text, read)
                yield explanation

    def measure_reasons(self, report: Audit, rows: Rows, scorer: Any) -> None:
        decider = Decider(self.model, top=1, flip=False, named_only=False)
        explain = partial(self.explanations, decider, intervene=None, words=False)
        measure_reasons(report, rows, scorer, explain)

    def check_reasons(self, rows: Dataset, validation: Dataset | None) -> list[str]:
        sample = self._labeled(sample_rows(rows, CHECKED_ROWS), "text", "label")
        checked = sample if validation is None else self._labeled(validation, "text", "label")
        data, kind = checked.data, "training" if validation is None else "validation"
        report = Audit(len(data))
        self.measure_reasons(report, checked, "auto")
        self.model.record_figures(report.figure_dicts(), f"{len(data):,} {kind} rows")
        lines = [f"\nOn {counted(len(data), f'{kind} row')}:"]
        lines += ["Warning: " * each.flagged + each.sentence for each in report.figures.values()]
        if why := report.unmeasured.get("reason_precision"):
            lines.append(f"No reason was checked. {why}")
        is_read = sample.reading.concepts.any(0).tolist()
        doubts = {
            name: "never found"
            for name, found in zip(self.model.config.concept_names, is_read, strict=True)
            if not found
        }
        for each in report.tables.get("reasons_by_concept", ()):
            if each["unreliable"]:
                doubts[each["concept"]] = f"{each['true']:.0%} of {each['shown']} confirmed"
        if doubts:
            lines.append("These concepts were not read reliably. Reword, label or drop them:")
        return lines + [f"  {printable(name)} ({why})" for name, why in doubts.items()]

    def export(self, path: str | os.PathLike) -> None:
        config = self.model.config
        # Of a model with windows, more than two: the exporter takes a size of 1 for fixed.
        length = min(config.tokens_read(size := config.max_seq_length or 5), 3 * size)
        mask = (torch.arange(length) < torch.tensor([[length], [length // 2 + 1]])).long()
        write_onnx(
            self.model, {"input_ids": torch.full_like(mask, 5), "attention_mask": mask}, ["batch", "tokens"], path
        )

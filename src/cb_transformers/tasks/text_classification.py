"""CB-LLM's text classifier."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ..concepts import ConceptSet
from ..data.batches import Batches, Collator
from ..data.columns import checked_texts, read_texts
from ..data.rows import column_tensor, token_inputs, tokenize, with_array
from ..data.tokens import DEFAULT_MAX_LENGTH, choose_max_length, choose_tokenizer, encode_texts, special_frame
from ..fitting.sparse_head import DEFAULT_PENALTY
from ..fitting.statistics import fix_standardization
from ..labeling.proposing import propose_concepts
from ..labeling.scorers import ChatScorer, Scorer, automatic_concept_scorer
from ..labeling.scoring import score_concepts
from ..modeling.pipelines import ConceptTextClassificationPipeline
from ..pretrained import CBLLMForSequenceClassification
from ..pretrained.backbones import evaluating
from ..reports.decisions import Decider, Explanation, Reading
from ..reports.onnx import write_onnx
from ..reports.words import heaviest, word_scores
from ..text import fold
from .arguments import CBTrainingArguments
from .classification import ClassifierRecipe, ClassifierSetup, ClassifierTask
from .text import TEXT_ARGUMENTS, TEXT_OPTIONS, TextRecipe, choose_scorer, choose_writer

DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"

STANDARDIZATION_ROWS = 256

# Texts are sorted by length within runs of this many, so that the first results come soon.
SORTED_RUN = 2048
BATCH_TOKENS = 2048


class TextClassifierSetup(ClassifierSetup):
    own_options = (*ClassifierSetup.own_options, *TEXT_OPTIONS, "concepts_per_class", "max_windows")
    max_length = DEFAULT_MAX_LENGTH

    def check(self, rows: Dataset) -> None:
        model = self.build(self.listed or ConceptSet(self.classes))
        self.max_length = choose_max_length(model, choose_tokenizer(model, None), self.options.max_length)
        self._scorer()

    def _scorer(self) -> Scorer:
        """A new one for each step, so that none holds memory during training."""
        return choose_scorer(self.options, self.device, self.max_length)

    def propose(self, rows: Dataset) -> ConceptSet:
        options, scorer = self.options, self._scorer()
        writer = (
            scorer.chat
            if isinstance(scorer, ChatScorer) and options.scorer == "chat"
            else choose_writer(options, self.device)
        )
        return propose_concepts(
            rows, writer=writer, scorer=scorer, concepts_per_class=options.concepts_per_class, seed=options.seed
        )

    def label(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet) -> tuple[Dataset, Dataset | None]:
        options = self.options
        is_published = options.recipe == "published" and options.scorer is None
        scorer = automatic_concept_scorer(self.device) if is_published else self._scorer()
        return score_concepts(rows, concepts, scorer=scorer, budget=options.budget, seed=options.seed), validation

    def build(self, concepts: ConceptSet) -> CBLLMForSequenceClassification:
        fields = self.config_fields() | self.options.given("max_windows") | {"text_columns": self.text_columns}
        return CBLLMForSequenceClassification.from_backbone(
            self.options.backbone or DEFAULT_TEXT_BACKBONE, concepts, **fields
        )


class TextClassifierRecipe(TextRecipe, ClassifierRecipe):
    own_arguments = (*ClassifierRecipe.own_arguments, *TEXT_ARGUMENTS)
    # From MiniLM-L6 through the usual 2e-5 and 1e-5 of BERT and RoBERTa.
    learning_rate_curve = (11e6, 0.75)
    peft_task_type = "SEQ_CLS"

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        super().__init__(task, args)
        if self.model.config.max_windows > 1:  # then the model itself splits the rows that we prepare
            self.model.config.update(
                {"max_seq_length": self.max_length, "window_frame": special_frame(self.tokenizer)}
            )

    @classmethod
    def schedule(cls, *settings: Any) -> dict[str, Any]:  # type: ignore[override]
        grouped = {"train_sampling_strategy": "group_by_length"}
        return ClassifierRecipe.schedule(*settings) | super().schedule(*settings) | grouped

    def encode(self, data: Dataset) -> Dataset:
        return tokenize(data, self.tokenizer, self.args.text_column, self.model.config.tokens_read(self.max_length))

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        if step > 0:
            return
        with evaluating(self.model):
            if self.args.concept_loss_weight:
                self._start_concepts(rows)
            if not self.model.bottleneck.fitted:
                batches = self._batches(rows, STANDARDIZATION_ROWS, "Measuring states")
                states = torch.cat([self.model.encode(**token_inputs(batch))[0] for batch in batches])
                fix_standardization(self.model.bottleneck, states.mean(0), states.var(0, correction=0))

    def _start_concepts(self, rows: Dataset) -> None:
        """Start each untrained concept at its prior, which a bias would take hundreds of steps to learn."""
        bottleneck = self.model.bottleneck
        untrained = ~bottleneck.reader.weight.any(1) | (bottleneck.fitted == 0)
        bottleneck.reader.bias[untrained] = self._prior(rows).logit(eps=0.01).to(bottleneck.kept)[untrained]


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

    def read(self, rows: Dataset | list[dict[str, Any]]) -> Reading:
        model, logits, states = self.model, [], []
        batches = Batches(
            rows, Collator(self.tokenizer.pad_token_id or 0), most_rows=self.batch_size, most_tokens=BATCH_TOKENS
        )
        with evaluating(model):
            for batch in batches.on(model.device, "Reading"):
                pooled, window_rows, _ = model.encode(**token_inputs(batch))
                logits.append(model.bottleneck.read(pooled, window_rows))
                if window_rows is not None:
                    sums = pooled.new_zeros(len(logits[-1]), pooled.shape[1]).index_add(0, window_rows, pooled)
                    pooled = sums / window_rows.bincount()[:, None]
                states.append(pooled)
            concept_logits = batches.in_order(logits)
            return Reading(model.bottleneck.activate(concept_logits), batches.in_order(states), concept_logits)

    def _read_runs(self, texts: Sequence[str]) -> Iterator[Reading]:
        for start in range(0, len(texts), SORTED_RUN):
            tokens, cut = encode_texts(self.tokenizer, texts[start : start + SORTED_RUN], self._length)
            if [] in tokens:
                raise ValueError(f"Text {start + tokens.index([])} has no tokens.")
            yield self.read([{"input_ids": ids} for ids in tokens])._replace(cut=cut)

    def read_data(self, data: Dataset, column: str) -> Reading:
        concepts, states, logits, cut = zip(*self._read_runs(read_texts(data, column)), strict=True)
        return Reading(torch.cat(concepts), torch.cat(states), torch.cat(logits), list(chain(*cut)))

    def concepts_to_fit(self, reading: Reading) -> Tensor:
        with evaluating(bottleneck := self.model.bottleneck):
            bottleneck.fit_activations(reading.concept_logits)
            return bottleneck.activate(reading.concept_logits)

    def explanations(self, decider: Decider, inputs: Any, intervene: Any, words: bool) -> Iterator[Explanation]:
        texts = read_texts(inputs, "text") if isinstance(inputs, Dataset) else checked_texts(inputs, "`inputs`")
        rule, done = decider.rule(intervene, len(texts)), 0
        for reading in self._read_runs(texts):
            rows = slice(done, done := done + len(reading.concepts))
            for text, explanation in zip(texts[rows], decider.decide(reading, rule[rows]), strict=True):
                explanation.subject = text
                # The words of a concept that was set had no say.
                read = [each for each in explanation.concepts if each.name not in (explanation.intervened or ())]
                if words and read:
                    indices = [decider.names.index(each.name) for each in read]
                    for each, scored in zip(read, word_scores(self.model, self.tokenizer, text, indices), strict=True):
                        each.words = heaviest(scored)
                yield explanation

    def export(self, path: str | os.PathLike) -> None:
        if self.model.config.max_windows > 1:
            raise ValueError("A model that reads in windows cannot be exported: their number depends on the texts.")
        mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
        write_onnx(
            self.model, {"input_ids": torch.full_like(mask, 5), "attention_mask": mask}, ["batch", "tokens"], path
        )

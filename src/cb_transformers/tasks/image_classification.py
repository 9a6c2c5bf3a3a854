"""VIRAL's sparse image classifier."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from transformers import ImageClassificationPipeline
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.archives import class_name
from ..data.columns import require_dataset
from ..data.concept_labels import stored_names
from ..data.images import ImageColumn, as_images
from ..data.loading import has_split, read_data, with_attribute_labels
from ..data.rows import class_members, column_tensor, covering_sample, require_all, sample_rows, with_array
from ..data.sources import Source, source_name
from ..data.table import Table, TableFormat, refuse_options
from ..files import write_whole
from ..fitting.gate import (
    FEWEST_LABELS,
    fit_concept_offsets,
    fit_directions,
    fit_similarity_scale,
    standardize_similarities,
    start_gate,
)
from ..fitting.sparse_head import DEFAULT_PENALTY
from ..fitting.statistics import fix_standardization
from ..labeling.captions import DEFAULT_CAPTIONER, PROMPT, Captioner
from ..labeling.embeddings import DEFAULT_ENCODER, EMBEDDING_BATCH_SIZE, DualEncoder, ImageEmbedder, embed_pictures
from ..labeling.rationales import select_rationales
from ..modeling.pipelines import ClassifierPipeline
from ..pretrained import VIRALForImageClassification
from ..pretrained.backbones import evaluating
from ..reports.audit import Audit, AuditSettings
from ..reports.audit_classifier import Rows
from ..reports.audit_truth import measure_image_truth
from ..reports.decisions import Decider, Explanation, Reading
from ..reports.onnx import write_onnx
from ..reports.pages import THUMBNAIL, Thumbnail
from ..reports.probes import with_own_bottleneck
from ..reports.trials import Trial
from .arguments import CBTrainingArguments
from .base import FirstList, Prediction, UnreadInputsError, epochs_for
from .classification import ClassifierRecipe, ClassifierSetup, ClassifierTask

logger = logging.get_logger(f"transformers.{__name__}")


EMBEDS = "image_embeds"

CAPTION_OPTIONS = ("captioner", "caption_prompt", "captions_per_class", "rationales")

IMAGE_BATCH_SIZE = 64
FEWEST_STEPS, FEWEST_EPOCHS = 1000, 20
START_ROWS, OFFSET_ROWS = 20_000, 2000
MOST_OFFSET_FITS = 20


class ImageSetup(ClassifierSetup):
    own_options = (
        *(*ClassifierSetup.own_options, *CAPTION_OPTIONS, "concepts_per_class", "concepts_from", "attribute_labels"),
        *("concepts_per_image", "alignment_weight", "gate_temperature"),
    )
    reason = "{source} holds images"
    proposes_with_backbone = True
    # Once its images are embedded, it trains in less time than its checkpoints would take.
    saves_checkpoints = False

    @classmethod
    def takes(cls, rows: Table | Dataset) -> bool:
        return isinstance(rows, Dataset)

    def parse(self, stored: Any) -> Dataset:
        options = self.options
        if options.attribute_labels is not None:
            stored = with_attribute_labels(
                stored, options.attribute_labels, options, self.listed.names if self.listed else ()
            )
        self.origin = options.concepts_from or ("attributes" if stored_names(stored) else "captions")
        if self.listed or self.origin != "captions":
            refuse_options(options.given(*CAPTION_OPTIONS), "the concepts do not come from captions")
        return stored

    def split(self) -> tuple[Dataset, Dataset | None]:
        if not self.options.given("eval", "eval_split") and has_split(self.source, "validation"):
            return self.rows, self.read_validation(self.source, ["validation"])
        return super().split()

    def row_keys(self) -> list[str]:
        return ImageColumn(self.rows).digests()

    @cached_property
    def encoder(self) -> DualEncoder:
        return DualEncoder(self.options.backbone or DEFAULT_ENCODER, device=self.device)

    def propose(self, rows: Dataset, on_first_list: FirstList | None = None) -> ConceptSet:
        options = self.options
        if self.origin == "classes":
            return ConceptSet({label: [class_name(label)] for label in self.classes})
        if self.origin == "attributes":
            if not (attributes := stored_names(rows)):
                raise ValueError(
                    "The images come with no attributes. Pass `attribute_labels`, or list the `concepts`."
                )
            return ConceptSet(attributes)
        captioner = Captioner(
            options.captioner or DEFAULT_CAPTIONER, prompt=options.caption_prompt or PROMPT, device=self.device
        )
        counts = options.given("concepts_per_class", "captions_per_class")
        selection = select_rationales(rows, captioner=captioner, encoder=self.encoder, seed=options.seed, **counts)
        if options.rationales is not None:
            Path(options.rationales).parent.mkdir(parents=True, exist_ok=True)
            write_whole(
                options.rationales, "".join(json.dumps(asdict(each)) + "\n" for each in selection.pictures).encode()
            )
            logger.info(f"Wrote the rationales of {len(selection.pictures):,} images to {options.rationales}.")
        return selection.concepts

    def build(self, concepts: ConceptSet) -> VIRALForImageClassification:
        return VIRALForImageClassification.from_backbone(
            self.encoder.model,
            concepts,
            processing_class=self.encoder.images.processor,
            concept_embeddings=self.encoder.embed_texts(concepts.descriptions),
            **self.config_fields() | self.options.given("concepts_per_image", "gate_temperature"),
        )

    def arguments(self) -> dict[str, Any]:
        weight = self.options.alignment_weight
        return super().arguments() | ({} if weight is None else {"alignment_loss_weight": weight})


class VIRALRecipe(ClassifierRecipe):
    """Closed-form fits start the bottleneck; then the gate and the head train on embeddings that never change."""

    defaults = {"concept_loss_weight": 1.0, "elastic_net_weight": 0.0}
    learning_rate_factors = {"head": 10.0}
    own_arguments = (*ClassifierRecipe.own_arguments, "image_column", "alignment_loss_weight")

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        super().__init__(task, args)
        self.model.freeze_encoder()

    @classmethod
    def schedule(cls, model: Any, rows: int, args: CBTrainingArguments, uses_peft: bool) -> dict[str, Any]:
        if uses_peft:
            raise ValueError("An image classifier's encoder stays frozen, so an adapter would have nothing to train.")
        if args.fsdp:
            raise ValueError("An image classifier trains only its small bottleneck, so FSDP has nothing to shard.")
        epochs = max(FEWEST_EPOCHS, epochs_for(FEWEST_STEPS, rows, IMAGE_BATCH_SIZE))
        return super().schedule(model, rows, args, uses_peft) | {
            "per_device_train_batch_size": IMAGE_BATCH_SIZE,
            "num_train_epochs": epochs,
        }

    @property
    def supervises(self) -> bool:
        return True  # the concepts' texts tie them to their names

    def encode(self, data: Dataset) -> Dataset:
        return self.task.encode(data, self.args.image_column)

    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        rows = super().prepare(data, need_labels=need_labels)
        if column_tensor(rows, "concept_labels").isnan().all():
            rows = rows.remove_columns("concept_labels")
        return rows.with_format("numpy")

    def check_concept_labels(self, rows: Dataset) -> None:
        """It needs none."""

    def check_fit_rows(self, rows: Dataset) -> None:
        require_all(class_members(rows, self.model.config), self.model.config.class_names, "class")

    def begin(self) -> None:
        self._label_sources.insert(0, "the dual encoder's similarity between an image and each concept")
        super().begin()

    def term_counts(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        counts = super().term_counts(batch)
        return counts | {"concept": counts["alignment"]}

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        epochs = min(MOST_OFFSET_FITS, math.ceil(self.args.num_train_epochs or 1))
        if step % math.ceil(total_steps / epochs):
            return
        with evaluating(self.model.bottleneck):
            if not self.model.bottleneck.fitted:
                rows = covering_sample(rows, class_members(rows, self.model.config), START_ROWS)
                embeds = self._column(rows, EMBEDS)
                fix_standardization(self.model.bottleneck, embeds.mean(0), embeds.var(0, correction=0))
                self._start(rows, embeds)
            self._spread(rows)

    def _start(self, rows: Dataset, embeds: Tensor) -> None:
        bottleneck, config = self.model.bottleneck, self.model.config
        fit_similarity_scale(bottleneck, embeds)
        if self.args.concept_loss_weight and "concept_labels" in rows.column_names:
            concept_labels = self._column(rows, "concept_labels")
            unused = ~fit_directions(bottleneck, embeds, concept_labels) & ~concept_labels.isnan().all(0)
            if unused.any():
                index = int(unused.nonzero()[0])
                logger.warning(
                    f"{int(unused.sum())} concepts, such as {config.concept_names[index]!r}, have fewer than "
                    f"{FEWEST_LABELS} labels, or none that differ. They keep the directions of their texts."
                )
        labels = self._column(rows, "labels")
        start_gate(
            bottleneck, embeds, (labels if config.multi_label else F.one_hot(labels, config.num_labels)).float()
        )

    def _spread(self, rows: Dataset) -> None:
        fit_concept_offsets(self.model.bottleneck, self._column(sample_rows(rows, OFFSET_ROWS), EMBEDS))

    @property
    def fits_head(self) -> bool:
        # The head that trained under noise does better than an exact fit, so that runs only to make it sparse.
        return bool(self.args.head_concepts_per_class)

    @property
    def head_penalty(self) -> float:
        return self.args.elastic_net_weight or DEFAULT_PENALTY

    def _column(self, rows: Dataset, column: str) -> Tensor:
        return column_tensor(rows, column).to(self.model.bottleneck.kept.device)


class PublishedVIRALRecipe(VIRALRecipe):
    """Nothing but gradient steps on the paper's loss."""

    defaults = {"concept_loss_weight": 0.0, "elastic_net_weight": 0.0}
    learning_rate_factors = {}

    def __init__(self, task: Any, args: CBTrainingArguments) -> None:
        if args.concept_loss_weight:
            raise ValueError("The published recipe has no use for concept labels. Leave out `concept_loss_weight`.")
        super().__init__(task, args)

    def _start(self, rows: Dataset, embeds: Tensor) -> None:
        standardize_similarities(self.model.bottleneck, embeds)

    def _spread(self, rows: Dataset) -> None:
        """One softmax has no offsets."""


class ConceptImageClassificationPipeline(ClassifierPipeline, ImageClassificationPipeline):
    """The stock class refuses `intervene`."""


class ImageClassificationTask(ClassifierTask):
    description = "an image classifier"
    model: VIRALForImageClassification
    model_class = VIRALForImageClassification
    setup_class = ImageSetup
    recipes = {"default": VIRALRecipe, "published": PublishedVIRALRecipe}
    input_name = app_page = "image"
    encoded_name = EMBEDS
    pipeline_class, processor_keyword = ConceptImageClassificationPipeline, "image_processor"

    def __init__(self, model: Any, processing_class: Any = None) -> None:
        super().__init__(model)
        if processing_class is not None:
            model.set_processing_class(processing_class)

    def load_rows(self, source: Source, form: TableFormat, splits: Sequence[str], attribute_labels: Any) -> Dataset:
        rows, config = self._images(source, form, splits, classes=self.model.config.class_names), self.model.config
        return (
            rows
            if attribute_labels is None
            else with_attribute_labels(rows, attribute_labels, form, config.concept_names)
        )

    def _images(self, source: Source, form: TableFormat, splits: Sequence[str], **settings: Any) -> Dataset:
        if isinstance(rows := read_data(source, form, splits, **settings), Table):
            raise ValueError(
                f"The model reads images, and {rows.source} has no column `image` or `path` that names some."
            )
        return rows

    def _embeddings(self, data: Dataset, column: str) -> Tensor:
        """A unit vector per row: the column `image_embeds` if there is one, or else the images' own."""
        require_dataset(data)
        if EMBEDS not in data.column_names:
            embeds = embed_pictures(self.model, data, image_column=column)
        elif (embeds := column_tensor(data, EMBEDS)).shape[1:] != (self.model.config.state_size,):
            raise ValueError(f"The column {EMBEDS!r} must hold {self.model.config.state_size} numbers in each row.")
        return F.normalize(embeds.float(), dim=-1)

    def encode(self, data: Dataset, column: str) -> Dataset:
        embeds = self._embeddings(data, column).numpy()
        return with_array(Dataset.from_dict({"row": range(len(embeds))}), EMBEDS, embeds).remove_columns("row")

    def read(self, rows: Dataset) -> Reading:
        return _read_embeddings(self.model.bottleneck, column_tensor(rows, EMBEDS))

    def trial(self, given: Image.Image, top: int) -> Trial:
        """Past the cache, which is not to keep what a visitor uploads."""
        embedder = ImageEmbedder.of(self.model)
        reading = _read_embeddings(self.model.bottleneck, embedder.compute([embedder.pixels(given)]))
        (small := given.copy()).thumbnail(THUMBNAIL)
        return Trial(Decider(self.model, top), reading, Thumbnail("Your image", small.copy))

    def read_again(self, bottleneck: Any, reading: Reading) -> Tensor:
        return _read_embeddings(bottleneck, reading.states).concepts

    def shown(self, data: Dataset, column: str) -> Sequence[Any]:
        if EMBEDS in data.column_names and column not in data.column_names:
            return [f"row {row}" for row in range(len(data))]
        return _thumbnails(ImageColumn(data, column))

    def explanations(
        self, decider: Decider, inputs: Any, intervene: Any, words: bool, skip_broken: bool = False
    ) -> Iterator[Explanation | None]:
        images = ImageColumn(inputs) if isinstance(inputs, Dataset) else as_images(inputs)
        embedder, shown, rule = ImageEmbedder.of(self.model), _thumbnails(images), decider.rule(intervene, len(images))
        for start in range(0, len(images), EMBEDDING_BATCH_SIZE):
            rows, opened, found = range(start, min(start + EMBEDDING_BATCH_SIZE, len(images))), {}, {}
            for row in rows:
                try:
                    opened[row] = embedder.pixels(images.open(row))
                except ValueError as error:
                    if not skip_broken:
                        raise
                    logger.warning(str(error))
            if opened:
                reading = _read_embeddings(self.model.bottleneck, embedder.compute(opened.values()))
                found = dict(zip(opened, decider.decide(reading, rule[list(opened)]), strict=True))
            for row, explanation in found.items():
                explanation.subject = shown[row]
            yield from map(found.get, rows)

    def predict(self, source: Source, form: TableFormat, intervene: Any, **settings: Any) -> Iterator[Prediction]:
        decider = Decider(
            self.model, settings.pop("top"), flip=settings.pop("flip"), named_only=settings.pop("named_only")
        )
        self.refuse(settings | {"text_column": form.text_columns or None})
        rows = self._images(source, form, form.splits(()), labeled=False)
        logger.info(f"Read {len(rows):,} images of {source_name(source)}.")
        paths, broken = tqdm(ImageColumn(rows).paths(), desc="Predicting", delay=2, leave=False), 0
        decisions = self.explanations(decider, rows, intervene, words=False, skip_broken=True)
        for row, (path, decision) in enumerate(zip(paths, decisions, strict=True)):
            broken += decision is None
            yield {"path": path or f"row {row}"}, decision
        if broken:
            raise UnreadInputsError(f"{broken:,} of {len(rows):,} images could not be read, and have no label.")

    @property
    def active_above(self) -> float:
        return 0 if self.model.config.recipe == "default" else super().active_above

    def measure_truth(self, report: Audit, rows: Rows, settings: AuditSettings) -> None:
        measure_image_truth(report, rows, settings)

    def random_concept_logits(self, test: Rows, train: Rows, settings: AuditSettings) -> Tensor:
        """The gate trains again too: it is what can spell out a class in concepts that mean nothing."""
        control, was_training = with_own_bottleneck(self.model), self.model.training
        trained = control.bottleneck
        with torch.random.fork_rng():
            torch.manual_seed(settings.seed)
            control.cb_bottleneck = type(trained)(control.config).to(trained.kept)
            control.bottleneck.reset_parameters()
            control.bottleneck.concept_embeddings.copy_(F.normalize(torch.randn_like(trained.concept_embeddings)))
            settings.train(
                control,
                Dataset.from_dict({EMBEDS: train.reading.states.cpu().numpy(), "labels": train.labels.numpy()}),
            )
        self.model.train(was_training)  # the two share their tower
        return control.bottleneck.head(self.read_again(control.bottleneck, test.reading)).detach().cpu()

    def export(self, path: str | os.PathLike) -> None:
        if self.model.processing_class is None:
            raise ValueError("The model came without an image processor. Give it one with `set_processing_class`.")
        inputs = dict(self.model.processing_class([Image.new("RGB", (64, 64))] * 2, return_tensors="pt"))
        if "spatial_shapes" in inputs:
            raise ValueError("A tower that takes images of any shape, as SigLIP 2's NaFlex does, cannot be exported.")
        write_onnx(self.model, inputs, ["batch"], path)


def _read_embeddings(bottleneck: Any, embeds: Tensor) -> Reading:
    with evaluating(bottleneck):
        return Reading(bottleneck(embeds)[1], embeds)


def _thumbnails(images: ImageColumn) -> list[Thumbnail]:
    return [Thumbnail(path or f"row {row}", partial(images.open, row)) for row, path in enumerate(images.paths())]

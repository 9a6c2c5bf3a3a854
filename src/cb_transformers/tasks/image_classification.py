"""VIRAL's sparse image classifier."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm
from transformers import ImageClassificationPipeline
from transformers.utils import logging

from ..data.columns import require_dataset
from ..data.corrections import Correction
from ..data.images import ImageColumn, as_images
from ..data.loading import ANY_SPLIT, read_data, with_attribute_labels
from ..data.pictures import Picture, images_of, pictures_in
from ..data.rows import class_members, column_tensor, sample_rows, with_array
from ..data.sources import Source, source_name
from ..data.table import Table, TableFormat
from ..fitting.familiarity import unseen_embeddings
from ..labeling.embeddings import EMBEDDING_BATCH_SIZE, ImageEmbedder, embed_pictures
from ..modeling.modeling_viral import viral_bottleneck
from ..modeling.pipelines import ClassifierPipeline
from ..pretrained import VIRALForImageClassification
from ..pretrained.backbones import evaluating
from ..reports.audit import Audit, AuditSettings
from ..reports.audit_classifier import Rows
from ..reports.audit_reasons import measure_naming
from ..reports.audit_truth import measure_image_truth
from ..reports.decisions import Decider, Explanation, Reading
from ..reports.onnx import write_onnx
from ..reports.pages import THUMBNAIL, WIDTH, Thumbnail
from ..reports.probes import with_own_bottleneck
from ..reports.regions import Maps, Region, seen_box
from ..reports.review import image_questions
from ..reports.trials import Trial
from ..text import counted, printable
from .base import Prediction, UnreadInputsError
from .classification import ClassifierTask
from .image_recipes import EMBEDS, START_ROWS, PublishedVIRALRecipe, VIRALRecipe
from .image_setup import ImageSetup
from .reviewing import review_rows

logger = logging.get_logger(f"transformers.{__name__}")


CHECKED_ROWS = 1000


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

    def embeddings(self, data: Dataset, column: str) -> Tensor:
        """A unit vector per row: the column `image_embeds` if there is one, or else the images' own."""
        require_dataset(data)
        if EMBEDS not in data.column_names:
            embeds = embed_pictures(self.model, data, image_column=column)
        elif (embeds := column_tensor(data, EMBEDS)).shape[1:] != (self.model.config.state_size,):
            raise ValueError(f"The column {EMBEDS!r} must hold {self.model.config.state_size} numbers in each row.")
        return F.normalize(embeds.float(), dim=-1)

    def encode(self, data: Dataset, column: str) -> Dataset:
        return _as_rows(self.embeddings(data, column))

    def fit_margin(self, rows: Dataset, validation: Dataset | None) -> None:
        rows = sample_rows(rows, START_ROWS)
        unseen = unseen_embeddings(column_tensor(rows, EMBEDS), class_members(rows, self.model.config))
        held_out = [column_tensor(validation, EMBEDS)] if validation else []
        super().fit_margin(_as_rows(torch.cat([unseen, *held_out])), None)

    def read(self, rows: Dataset) -> Reading:
        return _read_embeddings(self.model.bottleneck, column_tensor(rows, EMBEDS))

    def read_inputs(self, pictures: Sequence[Picture]) -> Reading:
        return self.read_data(images_of(pictures), "image")

    def presence(self, embeds: Tensor) -> Tensor:
        """Above 0 where a concept is in view, whether or not it is confirmed and the gate chooses it."""
        return self.model.bottleneck.presence(embeds.to(self.model.bottleneck.kept)).cpu()

    def found(self, embeds: Tensor) -> Tensor:
        return self.presence(embeds) > 0

    @cached_property
    def _embedder(self) -> ImageEmbedder:
        return ImageEmbedder.of(self.model)

    def _prepared(self, image: Image.Image) -> tuple[Any, Any]:
        return self._embedder.pixels(image), seen_box(self._embedder.processor, image.size)

    def _look(self, prepared: Sequence[tuple[Any, Any]]) -> tuple[Reading, Sequence[Maps | None]]:
        """Past the cache, which holds no maps, and is not to keep what a visitor uploads."""
        sight, bottleneck = self._embedder.compute([pixels for pixels, _ in prepared]), self.model.bottleneck
        reading = _read_embeddings(bottleneck, sight.embeds)
        if not self.model.config.confirms_concepts:
            return reading, [None] * len(prepared)
        scored = zip(bottleneck.locate(sight.patches), prepared, strict=True)
        return reading, [Maps(scores, self._embedder.grid(pixels), box) for scores, (pixels, box) in scored]

    def region(self, image: Image.Image, concept: int) -> Region | None:
        [maps] = self._look([self._prepared(image)])[1]
        return maps.region(concept) if maps else None

    def trial(self, given: Image.Image, top: int) -> Trial:
        reading, [maps] = self._look([self._prepared(given)])
        (small := given.copy()).thumbnail(THUMBNAIL)
        trial = Trial(Decider(self.model, top), reading, Thumbnail("Your image", small.copy))
        if maps:
            active = reading.concepts[0].nonzero()[:, 0].tolist()
            trial.evidence = {trial.decider.names[index]: maps.region(index) for index in active}
        return trial

    def load_inputs(self, source: Source, form: TableFormat) -> tuple[list[Any], Any]:
        if not self.model.config.confirms_concepts:
            raise ValueError(
                "Only an image model of the default recipe and of version 0.2 or later takes corrections."
            )
        rows = self.load_rows(source, form, form.splits(["train", *ANY_SPLIT]), None)
        return pictures_in(rows), self.class_labels(rows, "label")

    def review(self, pictures: list[Any], count: int, earlier: list[Correction]) -> list[dict[str, str]]:
        return review_rows(self, pictures, count, earlier)

    def questions(self, reading: Reading) -> Iterator[tuple[int, int]]:
        uses = torch.where(self.model.bottleneck.kept > 0, reading.concepts.count_nonzero(0), -1)
        return image_questions(self.presence(reading.states).numpy(), uses.cpu().numpy())

    def hint(self, picture: Picture, reading: Reading, row: int, concept: int) -> str:
        return ""

    def check_reasons(self, rows: Dataset, validation: Dataset | None) -> list[str]:
        if not self.model.config.confirms_concepts:
            return []
        data, kind = (validation, "validation") if validation else (sample_rows(rows, CHECKED_ROWS), "training")
        measure_naming(report := Audit(len(data)), self._labeled(data, "image", "label"))
        self.model.record_figures(report.figure_dicts(), f"{len(data):,} {kind} rows")
        lines = [f"\nOn {counted(len(data), f'{kind} row')}:"]
        lines += ["Warning: " * each.flagged + each.sentence for each in report.figures.values()]
        if names := self.model.unconfirmed_concepts:
            lines.append(
                f"{len(names):,} of {counted(self.model.config.num_concepts, 'concept')} could not be confirmed on "
                "held-out images, so are never a reason. Reword, label or drop them:"
            )
            lines.append(textwrap.indent(textwrap.fill("; ".join(map(printable, names)), WIDTH), "  "))
        return lines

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
        shown, rule = _thumbnails(images), decider.rule(intervene, len(images))
        places = {name: place for place, name in enumerate(decider.names)}
        for start in range(0, len(images), EMBEDDING_BATCH_SIZE):
            rows, opened, found = range(start, min(start + EMBEDDING_BATCH_SIZE, len(images))), {}, {}
            for row in rows:
                try:
                    opened[row] = self._prepared(images.open(row))
                except ValueError as error:
                    if not skip_broken:
                        raise
                    logger.warning(str(error))
            if opened:
                reading, all_maps = self._look(list(opened.values()))
                decisions = decider.decide(reading, rule[list(opened)])
                for row, explanation, maps in zip(opened, decisions, all_maps, strict=True):
                    found[row], explanation.subject = explanation, shown[row]
                    for each in explanation.concepts:
                        if maps and each.name not in (explanation.intervened or ()):
                            each.evidence = maps.region(places[each.name])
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
            control.config.confirms_concepts = False  # none would pass
            control.cb_bottleneck = viral_bottleneck(control.config).to(trained.kept)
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


def _as_rows(embeds: Tensor) -> Dataset:
    return with_array(Dataset.from_dict({"row": range(len(embeds))}), EMBEDS, embeds.numpy()).remove_columns("row")


def _read_embeddings(bottleneck: Any, embeds: Tensor) -> Reading:
    with evaluating(bottleneck):
        if not bottleneck.config.confirms_concepts:
            return Reading(bottleneck(embeds)[0].concepts, embeds)
        found, plain_logits, _ = bottleneck.readout(bottleneck.unit(embeds))
        return Reading(bottleneck.activate(found), embeds, found, plain_logits=plain_logits)


def _thumbnails(images: ImageColumn) -> list[Thumbnail]:
    return [Thumbnail(path or f"row {row}", partial(images.open, row)) for row, path in enumerate(images.paths())]

"""From images to an untrained image classifier: its concepts, their labels, and people's answers."""

import json
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers.utils import logging

from ..concepts import ConceptSet
from ..data.archives import class_name
from ..data.columns import read_classes
from ..data.concept_labels import stored_names, with_concept_labels
from ..data.corrections import Correction, answers_for
from ..data.images import ImageColumn
from ..data.loading import has_split, with_attribute_labels
from ..data.pictures import images_of, located, picture_answers, pictures_in
from ..data.sources import source_name
from ..data.table import Table, refuse_options
from ..files import write_whole
from ..labeling.captions import DEFAULT_CAPTIONER, PROMPT, Captioner
from ..labeling.embeddings import (
    DEFAULT_ENCODER,
    DualEncoder,
)
from ..labeling.languages import models_for
from ..labeling.picture_labels import score_captions
from ..labeling.rationales import select_rationales
from ..pretrained import VIRALForImageClassification
from ..pretrained.backbones import backbone_name
from .base import FirstList
from .starting import CorrectableSetup, former_columns, with_concepts
from .text import choose_scorer

logger = logging.get_logger(f"transformers.{__name__}")


CAPTION_OPTIONS = ("captioner", "caption_prompt", "captions_per_class")
SCORER_OPTIONS = ("scorer", "writer", "endpoint", "budget")
GATE_OPTIONS = ("concepts_per_image", "gate_temperature")
BY_CONCEPT = (
    *("concept_embeddings", "directions", "confirmed", "queries", "similarity_floor", "similarity_scale"),
    *("concept_offset", "gate.weight", "gate.bias"),
)


class ImageSetup(CorrectableSetup):
    own_options = (
        *(*CorrectableSetup.own_options, *CAPTION_OPTIONS, *SCORER_OPTIONS, *GATE_OPTIONS),
        *("concepts_per_class", "concepts_from", "attribute_labels", "rationales", "alignment_weight"),
    )
    input_name = "image"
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
            refuse_options(options.given("rationales"), "the concepts do not come from captions")
            if not self.reads_captions:
                refuse_options(options.given(*CAPTION_OPTIONS), "the concepts do not come from captions")
        if not self.reads_captions:
            refuse_options(options.given(*SCORER_OPTIONS), "no captions are scored")
        elif options.scorer != "chat":
            refuse_options(
                options.given("writer", "endpoint"), "captions give the concepts, and `scorer` is not 'chat'"
            )
        return stored

    @property
    def reads_captions(self) -> bool:
        return self.options.recipe != "published" and self.options.concepts_from != "classes"

    def can_start_from(self, config: Any) -> bool:
        return getattr(config, "confirms_concepts", False)

    @cached_property
    def classes(self) -> list[str]:
        return self.start.config.class_names if self.start else super().classes

    def split(self) -> tuple[Dataset, Dataset | None]:
        if not self.options.given("eval", "eval_split") and has_split(self.source, "validation"):
            return self.rows, self.read_validation(self.source, ["validation"])
        return super().split()

    def row_keys(self) -> list[str]:
        return ImageColumn(self.rows).digests()

    def held_out_keys(self, validation: Dataset) -> list[str]:
        return ImageColumn(validation).digests()

    @cached_property
    def encoder(self) -> DualEncoder:
        name = backbone_name(self.start) if self.start else self.options.backbone or DEFAULT_ENCODER
        if not name:
            raise ValueError(
                "A new concept needs the model's dual encoder, which was not found. Put its folder beside the model's."
            )
        return DualEncoder(name, device=self.device)

    def captioner(self) -> Captioner:
        name, prompt = self.options.captioner or DEFAULT_CAPTIONER, self.options.caption_prompt or PROMPT
        return Captioner(name, prompt=prompt, device=self.device)

    def check(self, rows: Dataset) -> None:
        self.answered: list[Correction] = []
        if self.corrections:
            folder = Path(source_name(self.options.corrections)).parent
            self.answered = located(self.corrections, pictures_in(self.rows), folder)
            ImageColumn(images_of({each.text: None for each in self.answered})).digests()  # type: ignore[misc]
            if self.listed:
                answers_for(self.answered, self.listed.names)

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
        counts = options.given("concepts_per_class", "captions_per_class")
        selection = select_rationales(
            rows, captioner=self.captioner(), encoder=self.encoder, seed=options.seed, **counts
        )
        if options.rationales is not None:
            Path(options.rationales).parent.mkdir(parents=True, exist_ok=True)
            write_whole(
                options.rationales, "".join(json.dumps(asdict(each)) + "\n" for each in selection.pictures).encode()
            )
            logger.info(f"Wrote the rationales of {len(selection.pictures):,} images to {options.rationales}.")
        return selection.concepts

    def label(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet) -> tuple[Dataset, Dataset | None]:
        answers_for(self.answered, concepts.names)  # refuses those of another list before the slow steps
        if self.options.recipe == "published":
            return rows, validation
        if self.origin == "classes":
            classes, members = read_classes(rows, "label")
            labels = np.array([members[:, list(map(classes.index, each.classes))].any(1) for each in concepts])
            return with_concept_labels(rows, labels.T.astype(np.float32), concepts.names), validation
        if not (new := self._new(concepts)):
            return rows, validation
        scorer = choose_scorer(self.options, self.device, models_for((), concepts.descriptions), strong=True)
        settings = self.options.given("budget", "captions_per_class", "seed")
        return score_captions(rows, new, captioner=self.captioner(), scorer=scorer, **settings), validation

    def _new(self, concepts: ConceptSet) -> list[Any]:
        columns = former_columns(self.start, concepts) if self.start else [None] * len(concepts)
        return [each for each, column in zip(concepts, columns, strict=True) if column is None]

    def build(self, concepts: ConceptSet) -> VIRALForImageClassification:
        fields = self.options.given(*GATE_OPTIONS) | {"held_out": self.held_out}
        if self.start:
            return self._continued(concepts, fields)
        return VIRALForImageClassification.from_backbone(
            self.encoder.model,
            concepts,
            processing_class=self.encoder.images.processor,
            concept_embeddings=self.encoder.embed_texts(concepts.descriptions),
            **self.config_fields() | fields,
        )

    @torch.no_grad()
    def _continued(self, concepts: ConceptSet, fields: dict[str, Any]) -> VIRALForImageClassification:
        """Its concepts keep their directions and maps. The gate and the heads train anew."""
        new = self._new(concepts)
        self.start.config.update(fields)
        bottleneck = with_concepts(self.start, concepts, dict.fromkeys(BY_CONCEPT, 0)).bottleneck
        if new:
            embeds = self.encoder.embed_texts(ConceptSet(new).descriptions).to(bottleneck.kept)
            bottleneck.concept_embeddings[[concepts.names.index(each.name) for each in new]] = embeds
        for tensor in (bottleneck.fitted, bottleneck.margin, bottleneck.concept_offset, *bottleneck.head.parameters()):
            tensor.zero_()
        return self.start

    def brief(self, recipe: Any, rows: Dataset, validation: Dataset | None) -> None:
        if self.answered:
            images, answers = picture_answers(self.answered, recipe.model.config.concept_names)
            recipe.answers = recipe.task.embeddings(images, "image"), torch.from_numpy(answers.labels)

    def revise(self, recipe: Any, rows: Dataset, validation: Dataset | None) -> list[str]:
        return recipe.on_answers

    def arguments(self) -> dict[str, Any]:
        weight = self.options.alignment_weight
        return super().arguments() | ({} if weight is None else {"alignment_loss_weight": weight})

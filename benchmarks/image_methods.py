"""Every method of the image benchmark, on one data set."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel, set_seed

import cb_transformers as cbt
from cb_transformers.data.concept_labels import read_concept_labels, with_concept_labels
from cb_transformers.data.images import ImageColumn
from cb_transformers.data.rows import with_array
from cb_transformers.fitting.directions import confirm
from cb_transformers.labeling.embeddings import DualEncoder, cached_vectors

from . import image_baselines as baselines
from .image_baselines import Answer, Pair
from .image_sets import ImageSet
from .plain import train_quietly

SHOWN = 10
# The methods whose concepts are not the attributes, and so have no human labels to agree with.
UNLABELED = ("proposed",)
METHODS: dict[str, Callable[["Methods"], Answer]] = {
    "probe": lambda m: baselines.probe(m.embeds, m.labels),
    "fixed list": lambda m: m.fixed_list(),
    "image model": lambda m: baselines.probe(m.image_features, m.labels),
    "label-free": lambda m: baselines.label_free(m.image_features, m.similarities[0], m.labels, SHOWN),
    "most similar": lambda m: baselines.most_similar(m.similarities, m.labels, SHOWN),
    "standardized": lambda m: baselines.most_similar(baselines.standardized(m.similarities), m.labels, SHOWN),
    "cdm": lambda m: baselines.cdm(m.embeds, m.similarities, m.labels),
    "sparse cdm": lambda m: baselines.cdm(m.embeds, m.similarities, m.labels, SHOWN),
    "printed": lambda m: m.viral(recipe="published"),
    "ours": lambda m: m.viral(),
    "random": lambda m: m.viral(at_random=True),
    "labeled": lambda m: m.viral(labeled=True),
    "proposed": lambda m: m.viral(m.proposed),
}


class Methods:
    def __init__(self, data: ImageSet, encoder: DualEncoder, image_model: str, seed: int) -> None:
        self.data, self.encoder, self.image_model, self.seed = data, encoder, image_model, seed
        self.labels, self.truth = (torch.tensor(list(rows["label"])) for rows in (data.train, data.held_out))
        self._captioned: dict[tuple[str, ...], NDArray[np.float32]] = {}

    def run(self, method: Callable[["Methods"], Answer]) -> Answer:
        set_seed(self.seed)
        return method(self)

    def _of_both(self, compute: Callable[[ImageColumn], Tensor]) -> Pair:
        return compute(ImageColumn(self.data.train)), compute(ImageColumn(self.data.held_out))

    @cached_property
    def embeds(self) -> Pair:
        self.encoder.images.patch_sample(ImageColumn(self.data.train))  # or those would be read twice
        return self._of_both(self.encoder.images.embed)

    @cached_property
    def similarities(self) -> Pair:
        directions = self.encoder.embed_texts(cbt.ConceptSet(self.data.attributes).descriptions)
        return self.embeds[0] @ directions.T, self.embeds[1] @ directions.T

    @cached_property
    def image_features(self) -> Pair:
        """The pooled output of an image model that knows no texts."""
        model = AutoModel.from_pretrained(self.image_model).to(self.encoder.device)
        processor = AutoImageProcessor.from_pretrained(self.image_model)

        def features(images: ImageColumn) -> Tensor:
            digests, open_image = images.by_digest()

            @torch.no_grad()
            def compute(batch: list[str]) -> Tensor:
                inputs = processor([open_image(digest) for digest in batch], return_tensors="pt")
                return model(**inputs.to(model.device)).pooler_output.flatten(1)

            return cached_vectors(compute, digests, self.image_model, "Reading with the image model")

        return self._of_both(features)

    @cached_property
    def proposed(self) -> cbt.ConceptSet:
        return cbt.propose_concepts(self.data.train, encoder=self.encoder, seed=self.seed)

    def fixed_list(self) -> Answer:
        """The probe, and for every image the attributes that are commonest in training."""
        commonest = baselines.top(torch.from_numpy(self.data.class_attributes[self.labels].mean(0))[None], SHOWN)
        return Answer(baselines.probe(self.embeds, self.labels).classes, commonest.expand(len(self.truth), -1))

    def viral(self, *args: Any, **kwargs: Any) -> Answer:
        return self.answer(self.trained(*args, **kwargs))

    @torch.no_grad()
    def answer(self, model: Any) -> Answer:
        (logits, named, concepts, _), reading = model.bottleneck(self.embeds[1])
        if model.config.recipe == "published":
            return Answer(logits.argmax(1).cpu(), baselines.top(reading.gate, 1).cpu(), model.config.num_concepts)
        return Answer(logits.argmax(1).cpu(), ((concepts > 0) & named[:, None]).cpu(), named=named.cpu())

    def captioned(self, concepts: cbt.ConceptSet) -> NDArray[np.float32]:
        if (key := tuple(concepts.names)) not in self._captioned:
            scored = cbt.score_captions(self.data.train, concepts, seed=self.seed)
            self._captioned[key] = read_concept_labels(scored, concepts.names)
        return self._captioned[key]

    def trained(
        self,
        concepts: cbt.ConceptSet | None = None,
        at_random: bool = False,
        labeled: bool = False,
        with_maps: bool = False,
        answers: Pair | None = None,
        alignment_loss_weight: float = cbt.CBTrainingArguments.alignment_loss_weight,
        **config: Any,
    ) -> cbt.VIRALForImageClassification:
        """`at_random`, the directions are not fitted, and the captions only say which are confirmed."""
        concepts = concepts or cbt.ConceptSet(self.data.attributes)
        classes = self.data.train.features["label"].names
        rows = self.data.train.select_columns(["label", *["image"] * with_maps])
        rows = with_array(rows, "image_embeds", self.embeds[0].numpy())
        if config.get("recipe") != "published":
            labels = self.data.class_attributes[self.labels] if labeled else self.captioned(concepts)
            rows = with_concept_labels(rows, labels, concepts.names)
        set_seed(self.seed)
        model = cbt.VIRALForImageClassification.from_backbone(
            self.encoder.model,
            concepts,
            classes,
            processing_class=self.encoder.images.processor,
            concept_embeddings=self.encoder.embed_texts(concepts.descriptions),
            **config,
        )
        if at_random:
            scores = self.embeds[0] @ model.bottleneck.directions.normal_().T.cpu()
            confirm(model.bottleneck, self.embeds[0], torch.from_numpy(labels), scores, list(range(len(concepts))))
        with tempfile.TemporaryDirectory() as folder:
            settings = {"save_strategy": "no", "disable_tqdm": True, "seed": self.seed, "dataloader_pin_memory": False}
            args = cbt.CBTrainingArguments(folder, alignment_loss_weight=alignment_loss_weight, **settings)
            trainer = cbt.CBTrainer(model, args, train_dataset=rows)
            trainer.recipe.answers = answers
            train_quietly(trainer)
        return model.eval()

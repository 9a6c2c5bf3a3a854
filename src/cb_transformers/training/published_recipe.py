"""The classifier's recipe as published in CB-LLM."""

from typing import Any

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor

from ..concepts.concept_set import ConceptSet
from ..concepts.scorers import automatic_concept_scorer
from ..data.columns import fold, read_texts
from .classifier_recipe import ClassifierRecipe
from .rows import column_tensor, with_array
from .sparse_head import DEFAULT_PENALTY


class PublishedRecipe(ClassifierRecipe):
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
        for index in np.flatnonzero(~own_class.any(0))[:1]:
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

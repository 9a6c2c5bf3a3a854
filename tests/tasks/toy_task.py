"""A fourth kind of model, written outside the package: it reads concepts from a text's letters, with no backbone."""

import string

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel
from transformers.utils import ModelOutput

from cb_transformers.modeling.configuration_concepts import ClassifierConfig
from cb_transformers.modeling.losses import classification_loss
from cb_transformers.modeling.modeling_cbllm_classifier import ClassifierBottleneck
from cb_transformers.pretrained import ConceptClassifier
from cb_transformers.pretrained.backbones import config_fields, label_fields
from cb_transformers.reports.decisions import Reading
from cb_transformers.tasks.classification import ClassifierRecipe, ClassifierSetup, ClassifierTask


class LettersConfig(ClassifierConfig):
    model_type = "letters"


class LettersModel(ConceptClassifier):
    config: LettersConfig
    architecture, task_auto_class = "LettersModel", "AutoModel"
    pipeline_tag, card_summary = "text-classification", "It counts letters."

    def __init__(self, config):
        super().__init__(config)
        self.cb_bottleneck = ClassifierBottleneck(config)
        self.post_init()

    def forward(self, counts, labels=None, concept_labels=None, intervene=None, num_items_in_batch=None):
        (logits, _, concepts, _), readout = self.decide(counts, self.encode_intervention(intervene, len(counts)))
        if labels is None:
            return ModelOutput(logits=logits, concepts=concepts)
        loss = classification_loss(logits, labels, False, num_items_in_batch)
        return ModelOutput(
            loss=loss, logits=logits, loss_terms=self.bottleneck.loss_terms(readout.concept_logits, concept_labels)
        )

    def decide(self, counts, rule=None):
        return self.cb_bottleneck(counts[:, None], torch.ones(len(counts), 1, dtype=torch.bool), rule)

    def find_processor(self, source, loader_kwargs):
        return None

    def card_snippet(self, example, concept):
        return ""


class LettersSetup(ClassifierSetup):
    def build(self, concepts):
        return LettersModel(LettersConfig(state_size=26, **config_fields(concepts), **label_fields(self.classes, ())))


class LettersRecipe(ClassifierRecipe):
    def prepare(self, data, **settings):
        return super().prepare(data, **settings).with_format("numpy")


class LettersTask(ClassifierTask):
    name, description = "letters", "a counter of letters"
    encoded_name = "counts"
    model_class, setup_class, recipes = LettersModel, LettersSetup, {"default": LettersRecipe}

    def encode(self, data, column):
        if "counts" in data.column_names:
            return data.select_columns("counts")
        return Dataset.from_dict(
            {"counts": [[float(text.count(c)) for c in string.ascii_lowercase] for text in data[column]]}
        )

    @torch.no_grad()
    def read(self, rows):
        counts = torch.tensor(rows.with_format(None)[:]["counts"])
        decision, readout = self.model.decide(counts)
        return Reading(decision.concepts, counts, readout.concept_logits)


AutoConfig.register(LettersConfig.model_type, LettersConfig)
AutoModel.register(LettersConfig, LettersModel)

"""The language model on a frozen backbone, from labeled texts. Its concepts are fitted with no trainer."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModel

from ..concepts import ConceptSet
from ..data.batches import row_lengths
from ..data.chats import chat_columns
from ..data.concept_labels import label_sources
from ..data.language_rows import language_rows
from ..data.rows import column_tensor, with_array
from ..data.sources import require_model_name
from ..data.table import refuse_options
from ..data.tokens import choose_max_length, choose_tokenizer
from ..fitting.calibration import calibrate
from ..fitting.frozen import ConceptFitter
from ..fitting.pushes import entangled, train_together
from ..hardware import has_fast_bfloat16
from ..modeling.language_bottlenecks import BOTTLENECKS
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import config_fields
from ..reports.audit_language import concept_targets
from ..reports.streaming import steered_samples
from .arguments import CBTrainingArguments
from .base import OWN_LABELS, Fitted
from .language_setup import LanguageSetup

# For each concept, of texts that have it and again of those that lack it.
MOST_TOKENS = 40_000


class FrozenSetup(LanguageSetup):
    own_options: tuple[str, ...] = ("writer", "scorer", "endpoint", "budget", "max_length", "start_from")
    reason = "the backbone is frozen"

    def check(self, rows: Dataset) -> None:
        refuse_options(self.options.given("epochs"), self.reason)
        if self.options.start_from is not None:
            refuse_options(self.options.given("backbone"), "the model is that of `start_from`")
            config = AutoConfig.from_pretrained(name := require_model_name(self.options.start_from))
            if getattr(config, "recipe", None) != "frozen":
                raise ValueError(f"{name} is no language model of the frozen recipe, so it can take no more concepts.")

    def build(self, concepts: ConceptSet) -> CBLLMForCausalLM:
        options, dtype = self.options, torch.bfloat16 if has_fast_bfloat16(self.device) else torch.float32
        if options.start_from is not None:
            model = AutoModel.from_pretrained(options.start_from, dtype=dtype, trust_remote_code=False)
            model = with_more_concepts(model, concepts)
        else:
            backbone = options.backbone or self.default_backbone
            settings: dict[str, Any] = {} if isinstance(backbone, torch.nn.Module) else {"dtype": dtype}
            model = CBLLMForCausalLM.from_backbone(backbone, concepts, recipe="frozen", **settings)
        model.freeze_backbone()
        model.set_processing_class(choose_tokenizer(model, None))
        is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
        return (model if is_placed else model.to(self.device)).eval()

    def fit(self, rows: Dataset, validation: Dataset | None, concepts: ConceptSet, out: Path) -> Fitted:
        model, seed = self.build(concepts), self.options.seed
        rows, validation = self.label(rows, validation, concepts)
        model.config.max_seq_length = choose_max_length(model, model.processing_class, self.options.max_length)
        model.config.trained_on_chats |= bool(chat_columns(rows.column_names) and model.processing_class.chat_template)
        prepared, due = _prepared(model, rows), due_concepts(model, concepts)
        alone = _fit_concepts(model, prepared, due, seed)
        held_out = prepared if validation is None else _prepared(model, validation)
        calibrate(model, held_out, CBTrainingArguments.calibration_samples, seed, progress=True, concepts=alone)
        note_sources(model, label_sources(rows) or [OWN_LABELS])
        return Fitted(model, list(steered_samples(model, seed)))


def _fit_concepts(model: CBLLMForCausalLM, rows: Dataset, concepts: list[int], seed: int) -> list[int]:
    """Return those that have no strengths yet."""
    labels, lengths = column_tensor(rows, "concept_labels"), row_lengths(rows)
    order = np.random.default_rng(seed).permutation(len(rows))

    def chosen(concept: int, present: bool) -> list[int]:
        found = order[(labels[:, concept] > 0.5 if present else labels[:, concept] <= 0.5).numpy()[order]]
        if not len(found):
            name, kind = model.config.concept_names[concept], "have" if present else "lack"
            raise ValueError(f"No training row is known to {kind} the concept {name!r}, so it cannot be fitted.")
        return found[: np.searchsorted(lengths[found].cumsum(), MOST_TOKENS) + 1].tolist()

    sides, fitter = {each: (chosen(each, True), chosen(each, False)) for each in concepts}, ConceptFitter(model)
    for concept, (having, lacking) in sides.items():
        fitter.fit(concept, list(rows.select(having)), list(rows.select(lacking)))
    if shared := entangled(model, concepts, labels):
        used = sorted({row for concept in shared for side in sides[concept] for row in side})
        train_together(model, shared, list(rows.select(used)), labels[used], seed)
    return [concept for concept in concepts if concept not in shared]


def _prepared(model: CBLLMForCausalLM, data: Dataset) -> Dataset:
    rows, sources = language_rows(data, model.processing_class, "text", model.config.max_seq_length or 0, split=True)
    return with_array(rows, "concept_labels", concept_targets(model, data, "text", "label").numpy()[sources])


def due_concepts(model: CBLLMForCausalLM, concepts: ConceptSet) -> list[int]:
    """The places of those that are yet to be fitted."""
    places = map(model.config.concept_names.index, concepts.names)
    return [place for place in places if model.bottleneck.untrained()[place]]


def note_sources(model: CBLLMForCausalLM, sources: list[str]) -> None:
    model.config.concepts_supervised = True
    model.config.label_sources = list(dict.fromkeys([*(model.config.label_sources or ()), *sources]))


@torch.no_grad()
def with_more_concepts(model: CBLLMForCausalLM, concepts: ConceptSet) -> CBLLMForCausalLM:
    """In place. A known name with a new description starts again, and all else stays as it is."""
    former, smaller = {each.name: each for each in model.config.concepts}, model.bottleneck
    changed = {
        each.name: each
        for each in concepts
        if each.name not in former or each.description not in (None, former[each.name].description)
    }
    model.config.update(config_fields(ConceptSet((former | changed).values())))
    same = [place for place, name in enumerate(former) if name not in changed]
    model.model.cb_bottleneck = larger = BOTTLENECKS["frozen"](model.config).to(smaller.kept)
    larger.reset_parameters()
    for name, tensor in larger.state_dict().items():
        rows = ... if name in ("state_mean", "state_std", "fitted") else same
        tensor[rows] = smaller.state_dict()[name][rows]
    return model

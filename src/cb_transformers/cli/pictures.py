"""The steps of `train` and `concepts` that are particular to pictures."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import set_seed

import cb_transformers as cbt

from ..concepts.captions import DEFAULT_CAPTIONER, PROMPT
from ..concepts.picture_embeddings import DEFAULT_ENCODER, DualEncoder
from ..data.attribute_names import class_name
from ..data.columns import label_names
from ..data.concept_labels import stored_names
from ..files import write_whole
from .output import note


@dataclass
class PictureFlags:
    """Each is None unless it was given."""

    concepts_from: str | None = None
    attribute_labels: Path | None = None
    captioner: str | None = None
    caption_prompt: str | None = None
    captions_per_class: int | None = None
    rationales: Path | None = None
    concepts_per_image: int | None = None
    alignment_weight: float | None = None
    gate_temperature: float | None = None

    def uses_captions(self, rows: Dataset) -> bool:
        return self.concepts_from == "captions" or (self.concepts_from is None and not stored_names(rows))


def choose_encoder(backbone: str | None, device: torch.device) -> DualEncoder:
    return DualEncoder(backbone or DEFAULT_ENCODER, device=device)


def picture_concepts(
    rows: Dataset, flags: PictureFlags, encoder: DualEncoder, per_class: int | None, seed: int
) -> cbt.ConceptSet:
    if flags.concepts_from == "classes":
        return cbt.ConceptSet({label: [class_name(label)] for label in label_names(rows, "label")})
    if not flags.uses_captions(rows):
        if not (attributes := stored_names(rows)):
            raise ValueError("The pictures come with no attributes. Pass --attribute-labels, or a list as --concepts.")
        return cbt.ConceptSet(attributes)
    selection = cbt.select_rationales(
        rows,
        captioner=cbt.Captioner(
            flags.captioner or DEFAULT_CAPTIONER, prompt=flags.caption_prompt or PROMPT, device=encoder.device
        ),
        encoder=encoder,
        concepts_per_class=per_class,
        captions_per_class=flags.captions_per_class,
        seed=seed,
    )
    if flags.rationales is not None:
        flags.rationales.parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps(asdict(picture)) + "\n" for picture in selection.pictures)
        write_whole(flags.rationales, "".join(lines).encode())
        note(f"Wrote the rationales of {len(selection.pictures):,} pictures to {flags.rationales}.")
    return selection.concepts


def picture_trainer(
    rows: Dataset,
    concepts: cbt.ConceptSet,
    encoder: DualEncoder,
    flags: PictureFlags,
    args: cbt.CBTrainingArguments,
    validation: Dataset | None,
    **config: Any,
) -> cbt.CBTrainer:
    settings = {"concepts_per_image": flags.concepts_per_image, "gate_temperature": flags.gate_temperature}
    config |= {name: value for name, value in settings.items() if value is not None}
    if flags.alignment_weight is not None:
        args.alignment_loss_weight = flags.alignment_weight
    set_seed(args.seed)
    model = cbt.VIRALForImageClassification.from_backbone(
        encoder.model,
        concepts,
        processing_class=encoder.pictures.processor,
        concept_embeddings=encoder.embed_texts(concepts.descriptions),
        **config,
    )
    return cbt.CBTrainer(model, args, train_dataset=rows, eval_dataset=validation)

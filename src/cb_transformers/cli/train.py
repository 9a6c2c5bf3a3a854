"""`cb-transformers train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from datasets import Dataset

import cb_transformers as cbt

from ..concepts.concept_set import STRUCTURED_SUFFIXES
from ..data.columns import label_names, read_column
from ..data.holdout import hold_out
from ..data.picture_loading import has_split
from ..data.pictures import Pictures
from ..data.table import TableFormat
from ..training.schedule import default_schedule, device_settings
from . import options as o
from .inputs import read_training_rows, read_validation_rows, refuse_flags
from .language import language_trainer, print_language_summary, read_language_rows
from .models import choose_device
from .output import note, plain_errors, refuse_existing
from .pictures import PictureFlags, choose_encoder, picture_concepts, picture_trainer
from .runs import Run, check_out, save_concepts, train_and_save
from .summary import print_summary
from .texts import TextFlags, text_trainer


@plain_errors()
@o.table_flags()
def train(
    data: o.Data,
    out: Annotated[Path, o.option(None, "The new or empty folder in which to save the model.")],
    task: Annotated[
        Literal["classify", "generate"], o.option(None, "A classifier, or a language model that concepts steer.")
    ] = "classify",
    eval_data: Annotated[
        str | None, o.option(o.DATA, "Validation rows; by default a tenth of DATA.", "--eval")
    ] = None,
    split: o.Split = None,
    eval_split: Annotated[str | None, o.option(o.DATA, "The split of --eval: validation, else test.")] = None,
    concepts: Annotated[Path | None, o.option(o.CONCEPTS, "A file of concepts; by default they are proposed.")] = None,
    writer: o.Writer = None,
    scorer: o.Scorer = None,
    endpoint: o.Endpoint = None,
    concepts_per_class: o.PerClass = None,
    budget: Annotated[int | None, o.option(o.CONCEPTS, "The text-concept pairs to score: 8,000.", min=1)] = None,
    concepts_from: o.ConceptsFrom = None,
    attribute_labels: o.AttributeLabels = None,
    captioner: o.Captioner = None,
    caption_prompt: o.CaptionPrompt = None,
    captions_per_class: o.CaptionsPerClass = None,
    rationales: o.Rationales = None,
    concepts_per_image: Annotated[int | None, o.option(o.PICTURES, "The most that are active: 10.", min=1)] = None,
    alignment_weight: Annotated[float | None, o.option(o.PICTURES, "The paper's lambda: 0.75.", min=0)] = None,
    gate_temperature: Annotated[float | None, o.option(o.PICTURES, "The paper's tau: 0.5.", min=1e-3)] = None,
    backbone: o.Backbone = None,
    recipe: Annotated[Literal["default", "published"], o.option(o.TRAINING, "Ours, or the paper's.")] = "default",
    epochs: Annotated[
        int | None, o.option(o.TRAINING, "3 for texts, 20 for pictures, 1 to generate; more on few rows.", min=1)
    ] = None,
    learning_rate: Annotated[
        float | None, o.option(o.TRAINING, "A text backbone's: 1e-4, or its adapter's: 1e-3.", min=0)
    ] = None,
    max_length: Annotated[int | None, o.option(o.TRAINING, "The tokens read at once: 256.", min=2)] = None,
    max_windows: Annotated[
        int | None, o.option(o.TRAINING, "Read a longer text in up to this many windows.", min=1)
    ] = None,
    balance: Annotated[
        bool, o.option(o.TRAINING, "Let rare classes count as much as common ones.", "--balance")
    ] = False,
    head_concepts_per_class: Annotated[
        int | None, o.option(o.TRAINING, "The most concepts on which a class may depend.", min=1)
    ] = None,
    overwrite: o.Overwrite = False,
    seed: o.Seed = 0,
    device: o.Device = None,
    *,
    form: TableFormat,
) -> None:
    """Train a classifier or a steerable language model, and print its scores."""
    run = Run(out, sorted(locals().items()))
    if not run.was_interrupted:
        check_out(out, overwrite)
        refuse_existing(rationales, "--rationales")
    listed = None
    if concepts is not None:
        refuse_flags({"concepts_per_class": concepts_per_class}, "--concepts lists the concepts")
        listed = cbt.ConceptSet.load(
            concepts, "utf-8" if concepts.suffix.lower() in STRUCTURED_SUFFIXES else form.encoding
        )
    for_texts = TextFlags(writer, scorer, endpoint, budget, learning_rate, max_length, max_windows)
    captioning = (captioner, caption_prompt, captions_per_class, rationales)
    for_pictures = PictureFlags(
        concepts_from, attribute_labels, *captioning, concepts_per_image, alignment_weight, gate_temperature
    )
    if task == "generate":
        unused = {"max_windows": max_windows, "balance": balance or None, "concepts_per_class": concepts_per_class}
        unused["head_concepts_per_class"] = head_concepts_per_class
        refuse_flags(asdict(for_pictures) | unused, "the task is to generate")
        rows, held_out, listed = read_language_rows(data, form, split, eval_data, eval_split, listed, seed)
        if "label" in rows.column_names:
            scoring = {"writer": writer, "scorer": scorer, "endpoint": endpoint, "budget": budget}
            refuse_flags(scoring, "the labels name the concepts")
        settings: dict[str, Any] = {
            "device": choose_device(device),
            "epochs": epochs,
            "recipe": recipe,
        }
        trainer = language_trainer(
            rows, listed, backbone, for_texts, held_out, **settings, output_dir=str(out), disable_tqdm=False, seed=seed
        )
        run.begin()
        train_and_save(trainer, out)
        save_concepts(listed, out / "concepts.yaml", proposed=False)
        print_language_summary(trainer.model, seed)
        run.finish()
        return note(f"Saved the model in {out}.")

    rows, text_columns = read_training_rows(
        data, form, split, (for_texts, for_pictures), seed, listed.names if listed else ()
    )
    labels, of_pictures = label_names(rows, "label"), text_columns is None
    multi_label = any(len(each) != 1 for each in read_column(rows, "label"))
    if eval_data is None and (eval_split or (of_pictures and has_split(data, "validation"))):
        eval_data = data
    validation: Dataset | None
    if eval_data is None:
        rows, validation = hold_out(rows, seed, Pictures(rows).digests() if of_pictures else None)
    else:
        splits = [eval_split] if eval_split else ["validation", "test"]
        validation = read_validation_rows(eval_data, form, splits, labels, of_pictures, seed)
    note(f"Training on {len(rows):,} {'pictures' if of_pictures else 'texts'} in {len(labels)} classes.")

    where = choose_device(device)
    schedule = (
        device_settings(where) | {"num_train_epochs": epochs}
        if of_pictures
        else default_schedule(len(rows), where, epochs)
    )
    args = cbt.CBTrainingArguments(
        str(out),
        **schedule,
        class_weights="balanced" if balance else None,
        head_concepts_per_class=head_concepts_per_class,
        disable_tqdm=False,
        seed=seed,
    )
    config: dict[str, Any] = {"labels": labels, "ordered_labels": False, "recipe": recipe}
    config["problem_type"] = "multi_label_classification" if multi_label else None
    if of_pictures:
        encoder = choose_encoder(backbone, where)
        listed = listed or picture_concepts(rows, for_pictures, encoder, concepts_per_class, seed)
        trainer = picture_trainer(rows, listed, encoder, for_pictures, args, validation, **config)
    else:
        config |= {"text_columns": text_columns}
        trainer, listed = text_trainer(
            rows,
            listed,
            backbone,
            for_texts,
            args,
            validation,
            device=where,
            per_class=concepts_per_class,
            **config,
        )
    run.begin()
    train_and_save(trainer, out)
    save_concepts(listed, out / "concepts.yaml", proposed=concepts is None)
    print_summary(trainer.model, validation)
    run.finish()
    note(f"Saved the model in {out}.")

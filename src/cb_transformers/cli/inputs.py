"""Reading the labelled rows of a command, whether texts or pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from datasets import Dataset
from transformers import PreTrainedConfig, PreTrainedModel

from ..analysis.reading import reads_pictures, writes_text
from ..data.labelled import labelled_data
from ..data.language_tables import language_data
from ..data.picture_loading import read_data, with_attribute_labels
from ..data.readers import read_table
from ..data.table import Table, TableFormat
from .pictures import PictureFlags
from .texts import TextFlags


def read_training_rows(
    source: str,
    form: TableFormat,
    split: str | None,
    flags: tuple[TextFlags, PictureFlags],
    seed: int,
    concepts: Sequence[str] = (),
) -> tuple[Dataset, list[str] | None]:
    """The rows, with a list of names as each one's `label`; and the columns of the texts, or None for pictures."""
    text_flags, picture_flags = flags
    rows = read_data(source, form, [split or "train"], seed=seed)
    if isinstance(rows, Table):
        refuse_flags(asdict(picture_flags), f"{source} holds texts")
        columns = [rows.header[column] for column in rows.text_columns(form.text_columns)]
        return labelled_data(rows, form, concepts=concepts), columns
    refuse_flags(asdict(text_flags), f"{source} holds pictures")
    if picture_flags.attribute_labels is not None:
        rows = with_attribute_labels(rows, picture_flags.attribute_labels, form, concepts)
    if concepts:
        refuse_flags({"concepts_from": picture_flags.concepts_from}, "--concepts lists the concepts")
    if concepts or not picture_flags.uses_captions(rows):
        names = ("captioner", "caption_prompt", "captions_per_class", "rationales")
        refuse_flags({name: getattr(picture_flags, name) for name in names}, "the concepts do not come from captions")
    return rows, None


def read_validation_rows(
    source: str, form: TableFormat, splits: Sequence[str], classes: Sequence[str], of_pictures: bool, seed: int
) -> Dataset:
    rows = read_data(source, form, splits, classes=classes, seed=seed)
    if isinstance(rows, Table) == of_pictures:
        raise ValueError(
            f"The training rows are {'pictures' if of_pictures else 'texts'}, and those of {source} are not."
        )
    return labelled_data(rows, form, classes=classes) if isinstance(rows, Table) else rows


def read_model_rows(source: str, form: TableFormat, splits: Sequence[str], model: PreTrainedModel) -> Dataset:
    """Labelled rows for a trained model, with any columns that are named after its concepts."""
    config = model.config
    if writes_text(model):
        table = read_table(source, form, form.needs(labelled=False), splits)
        return language_data(table, form, concepts=config.concept_names, labels_are_complete=config.exclusive)
    if not reads_pictures(model):
        form = with_trained_columns(form, config)
    rows = read_data(source, form, splits, classes=config.class_names)
    if isinstance(rows, Table) == reads_pictures(model):
        raise ValueError(
            f"The model reads {'pictures' if reads_pictures(model) else 'texts'}, and {source} holds none."
        )
    if not isinstance(rows, Table):
        return rows
    return labelled_data(rows, form, classes=config.class_names, concepts=config.concept_names)


def with_trained_columns(form: TableFormat, config: PreTrainedConfig) -> TableFormat:
    """Unless the user names others, the text columns are those that `train` read."""
    return replace(form, text_columns=form.text_columns or config.text_columns or ())


def refuse_flags(flags: Mapping[str, object], reason: str) -> None:
    if given := [name for name, value in flags.items() if value is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} does not apply, since {reason}.")

"""Reading the rows that `train` and `concepts` learn from, whether texts or pictures."""

from collections.abc import Sequence
from dataclasses import asdict

from datasets import Dataset

from ..data.labelled import labelled_data
from ..data.picture_loading import read_data, with_attribute_labels
from ..data.readers import TableFormat
from ..data.table import Table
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


def refuse_flags(flags: dict[str, object], reason: str) -> None:
    for name in (name for name, value in flags.items() if value is not None):
        raise ValueError(f"--{name.replace('_', '-')} does not apply, since {reason}.")

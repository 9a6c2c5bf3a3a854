"""The data arguments that the example scripts share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from datasets import Dataset

import cb_transformers as cbt


@dataclass
class DataArguments:
    dataset_name: str | None = field(default=None, metadata={"help": "A Hub data set with a `train` split."})
    dataset_config_name: str | None = None
    validation_split: str | None = field(default=None, metadata={"help": "The split of it to evaluate on."})
    train_file: str | None = field(default=None, metadata={"help": "A CSV, TSV, JSON, Parquet or Excel file."})
    validation_file: str | None = None
    encoding: str = "utf-8"
    max_train_samples: int | None = field(default=None, metadata={"help": "Train on a sample of this many rows."})

    def load(
        self, text_column: str, label_column: str, concepts: Sequence[str] = ()
    ) -> tuple[Dataset, Dataset | None, list[str]]:
        """Return the training rows, the validation rows if any were named, and the labels."""
        if (self.dataset_name is None) == (self.train_file is None):
            raise ValueError("Pass either --dataset_name or --train_file.")
        if self.validation_split and not self.dataset_name:
            raise ValueError("--validation_split needs --dataset_name. For a file, pass --validation_file.")
        read = partial(
            cbt.load_table,
            text_column=text_column,
            label_column=label_column,
            concepts=concepts,
            encoding=self.encoding,
            subset=self.dataset_config_name,
        )
        columns = {"text": text_column, "label": label_column}

        train, validation = read(self.train_file or self.dataset_name), None
        if isinstance(train[0]["label"], list):
            raise ValueError("This script takes one label per text. For several, use `cb-transformers train`.")
        labels = sorted(train.unique("label"))
        if self.max_train_samples:
            train = train.shuffle(seed=0).select(range(min(len(train), self.max_train_samples)))
        if self.validation_file or self.validation_split:
            source, split = self.validation_file or self.dataset_name, self.validation_split or "validation"
            validation = read(source, labels=labels, split=split).rename_columns(columns)
        return train.rename_columns(columns), validation, labels

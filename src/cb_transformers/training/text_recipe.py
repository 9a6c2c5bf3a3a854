"""What the recipes of the two text models share."""

from collections.abc import Iterator

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokens import choose_max_length, choose_tokenizer
from .arguments import CBTrainingArguments
from .recipe import Recipe
from .rows import Collator, sample_rows, sorted_batches


class TextRecipe(Recipe):
    collator: Collator
    token_labels = False
    how_to_label: str

    def __init__(
        self, model: PreTrainedModel, processing_class: PreTrainedTokenizerBase | None, args: CBTrainingArguments
    ) -> None:
        super().__init__(model, processing_class, args)
        model.set_processing_class(choose_tokenizer(model, processing_class))
        self.tokenizer = self.processing_class = model.processing_class
        self.max_length = choose_max_length(model, self.tokenizer, args.max_length)
        self.collator = Collator(self.tokenizer.pad_token_id, self.token_labels)
        self._pad_token_id = getattr(model.config.text_config, "pad_token_id", None)

    @property
    def supervises(self) -> bool:
        return bool(self.args.concept_loss_weight)

    def begin(self) -> None:
        super().begin()
        config = self.model.config
        config.max_seq_length = self.max_length
        # The Trainer has just copied the tokenizer's, which on reload would renumber RoBERTa's positions, and make
        # GPT-2 warn that every start token is padding. Our models go by the attention mask.
        config.text_config.pad_token_id = self._pad_token_id

    def check_concept_labels(self, rows: Dataset) -> None:
        """Refuse to train concepts whose names would mean nothing."""
        if not self.args.concept_loss_weight:
            return
        labelled = self._known_targets(rows)[1].any(0).tolist()
        missing = [
            name for name, is_known in zip(self.model.config.concept_names, labelled, strict=True) if not is_known
        ]
        if missing:
            which = (
                f"for {len(missing)} of the concepts, such as {missing[0]!r}"
                if any(labelled)
                else "for any of the model's concepts"
            )
            raise ValueError(
                f"The training rows have no concept labels {which}, so the names would mean nothing. "
                f"{self.how_to_label} To train without them, set `concept_loss_weight=0`."
            )

    def _batches(self, rows: Dataset, limit: int, progress: str) -> Iterator[dict[str, Tensor]]:
        label = None if self.args.disable_tqdm else progress
        return sorted_batches(
            sample_rows(rows, limit), self.collator, self.args.train_batch_size, self.model.device, label
        )

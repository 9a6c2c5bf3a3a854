"""How the text classifier trains."""

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.tokens import special_frame
from ..models.backbone import evaluating
from .arguments import CBTrainingArguments
from .classifier_rows import class_members, is_encoded, with_classes, with_loss_weights
from .coverage import require_all
from .rows import token_inputs, tokenize, with_array
from .sparse_head import DEFAULT_PENALTY, TextHeadFitter, remember_fit
from .statistics import fix_standardisation
from .text_recipe import TextRecipe

STANDARDISATION_ROWS = 256


class ClassifierRecipe(TextRecipe):
    """The class loss and the concept loss train everything together; then the head is fitted exactly."""

    # With a lighter concept loss or a slower head, the class loss gets its margins by bending the activations, and
    # concepts light up for their whole class. A heavier concept loss costs accuracy.
    defaults = {"concept_loss_weight": 2.0, "elastic_net_weight": DEFAULT_PENALTY}
    learning_rate_factors = {"head": 3.0}
    how_to_label = "Add them with `score_concepts`, or in columns named after the concepts."

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: CBTrainingArguments
    ) -> None:
        super().__init__(model, tokenizer, args)
        if model.config.max_windows > 1:  # then the model itself splits the rows that we prepare
            model.config.update({"max_seq_length": self.max_length, "window_frame": special_frame(self.tokenizer)})

    def prepare(self, data: Dataset, *, need_labels: bool = True) -> Dataset:
        rows = tokenize(data, self.tokenizer, self.args.text_column, self.model.config.tokens_read(self.max_length))
        if need_labels or self.args.label_column in data.column_names or is_encoded(data, self.args.label_column):
            rows = with_classes(rows, data, self.model.config, self.args.label_column)
        return with_array(rows, "concept_labels", self._concept_labels(data))

    def prepare_training(self, data: Dataset) -> Dataset:
        return with_loss_weights(self.prepare(data), self.model.config, self.args.class_weights)

    def check_fit_rows(self, rows: Dataset) -> None:
        if self.args.final_head_fit:
            require_all(class_members(rows, self.model.config), self.model.config.class_names, "class")

    def before_step(self, rows: Dataset, step: int, total_steps: int) -> None:
        if step > 0:
            return
        with evaluating(self.model):
            if self.args.concept_loss_weight:
                self._start_concepts(rows)
            if not self.model.bottleneck.fitted:
                batches = self._batches(rows, STANDARDISATION_ROWS, "Measuring states")
                states = torch.cat([self.model.encode(**token_inputs(batch))[0] for batch in batches])
                fix_standardisation(self.model.bottleneck, states.mean(0), states.var(0, correction=0))

    def _start_concepts(self, rows: Dataset) -> None:
        """Start each untrained concept at its prior, which a bias would take hundreds of steps to learn."""
        bottleneck = self.model.bottleneck
        untrained = ~bottleneck.reader.weight.any(1) | (bottleneck.fitted == 0)
        bottleneck.reader.bias[untrained] = self._prior(rows).logit(eps=0.01).to(bottleneck.kept)[untrained]

    def finish(self, rows: Dataset, validation: Dataset | None) -> None:
        args = self.args
        assert args.elastic_net_weight is not None
        fitter = TextHeadFitter(self.model, self.tokenizer, args.train_batch_size, not args.disable_tqdm)
        if args.final_head_fit:
            fitter.fit_weights(rows, args.elastic_net_weight, args.head_concepts_per_class)
        fitter.fit_thresholds(rows)  # not on the validation rows, whose F1 is reported
        remember_fit(self.model, args.elastic_net_weight, args.head_concepts_per_class, args.class_weights)

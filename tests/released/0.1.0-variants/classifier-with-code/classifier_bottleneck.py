"""The text classifier's bottleneck, in its two recipes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .bottleneck import ConceptBottleneck
from .configuration_cbllm import CBLLMSequenceClassificationConfig
from .intervention import apply_rule
from .losses import concept_loss, cubed_cosine_loss, elastic_net
from .windows import highest_per_row

# What a concept's logit is from when it is added until it is trained: a probability of about 0.01.
ABSENT = -4.6


class ClassifierBottleneck(ConceptBottleneck):
    """`pooled state -> sigmoid concepts -> linear head`. Nothing else reaches the logits.

    Buffers:
        thresholds: In a multi-label model, the probability above which each label applies.
    """

    thresholds: Tensor | None

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config, exclusive=False)
        self.head = nn.Linear(config.num_concepts, config.num_labels)
        self.register_buffer("thresholds", torch.empty(config.num_labels) if config.multi_label else None)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.head.weight, std=0.02)
        init.zeros_(self.head.bias)
        if self.thresholds is not None:
            init.constant_(self.thresholds, 0.5)

    @torch.no_grad()
    def take_over(self, smaller: "ClassifierBottleneck") -> None:
        """Compute what `smaller` does with our first concepts. The others are absent, and have no weight."""
        self.reset_parameters()
        for name, parameter in self.named_parameters():
            parameter.zero_().requires_grad_(smaller.get_parameter(name).requires_grad)
        self.reader.bias.fill_(ABSENT)
        ours = self.state_dict()
        for name, tensor in smaller.state_dict().items():
            ours[name][tuple(map(slice, tensor.shape))] = tensor

    def read(self, pooled: Tensor, window_rows: Tensor | None = None) -> Tensor:
        """The concepts' logits. If `pooled` has a state per window, `window_rows` gives each one's text."""
        with self.full_precision():
            logits = self.refine(self.reader(self.standardise(pooled.to(self.state_mean))))
            return logits if window_rows is None else highest_per_row(logits, window_rows)

    def refine(self, logits: Tensor) -> Tensor:
        return logits

    def fit_activations(self, concept_logits: Tensor) -> None:
        """Fit whatever `activate` needs to know of the training rows' logits."""

    def forward(
        self, pooled: Tensor, rule: Tensor | None = None, window_rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the class logits, the concepts after and before the intervention, and the concepts' logits."""
        concept_logits = self.read(pooled, window_rows)
        with self.full_precision():
            predicted = self.activate(concept_logits)
            concepts = apply_rule(predicted, rule)
            return self.head(concepts), concepts, predicted, concept_logits

    def concept_loss(self, concept_logits: Tensor, concept_labels: Tensor) -> Tensor:
        return concept_loss(concept_logits, concept_labels, self.exclusive)

    def loss_terms(self, concept_logits: Tensor, concept_labels: Tensor | None) -> dict[str, Tensor]:
        terms = {"elastic_net": elastic_net(self.head.weight)}
        if concept_labels is not None:
            terms["concept"] = self.concept_loss(concept_logits, concept_labels)
        return terms


class PublishedBottleneck(ClassifierBottleneck):
    """`pooled state -> linear map and residual MLP -> standardise -> ReLU -> linear head`, as in the CB-LLM paper.

    Buffers:
        concept_mean, concept_std: The statistics of the concepts' logits, fitted with the head.
    """

    concept_mean: Tensor
    concept_std: Tensor

    def __init__(self, config: CBLLMSequenceClassificationConfig) -> None:
        super().__init__(config)
        self.refiner = nn.Linear(config.num_concepts, config.num_concepts)
        self.register_buffer("concept_mean", torch.empty(config.num_concepts))
        self.register_buffer("concept_std", torch.empty(config.num_concepts))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init.normal_(self.refiner.weight, std=0.1 / math.sqrt(self.refiner.in_features))
        init.zeros_(self.refiner.bias)
        init.zeros_(self.concept_mean)
        init.ones_(self.concept_std)

    def refine(self, logits: Tensor) -> Tensor:
        return logits + self.refiner(F.gelu(logits))

    def fit_activations(self, concept_logits: Tensor) -> None:
        self.concept_mean.copy_(concept_logits.mean(0))
        self.concept_std.copy_(concept_logits.std(0, correction=0).clamp(min=1e-3))

    def activate(self, logits: Tensor) -> Tensor:
        # The paper trains in two stages, and the class loss never reaches the concepts.
        logits = logits.detach() if self.training else logits
        return F.relu((logits - self.concept_mean) / self.concept_std) * self.kept

    def concept_loss(self, concept_logits: Tensor, concept_labels: Tensor) -> Tensor:
        return cubed_cosine_loss(concept_logits, concept_labels)


def classifier_bottleneck(config: CBLLMSequenceClassificationConfig) -> ClassifierBottleneck:
    return (PublishedBottleneck if config.recipe == "published" else ClassifierBottleneck)(config)

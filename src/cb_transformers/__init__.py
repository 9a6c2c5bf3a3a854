"""Concept bottleneck models as ordinary Hugging Face models. Importing this package registers its Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .models import (
    CBLLMCausalLMConfig,
    CBLLMForCausalLM,
    CBLLMForSequenceClassification,
    CBLLMSequenceClassificationConfig,
    Concept,
)

if TYPE_CHECKING:
    from .concepts.chat import ChatModel
    from .concepts.concept_set import ConceptSet
    from .concepts.endpoint import ChatEndpoint
    from .concepts.proposing import propose_concepts
    from .concepts.scorers import CosineScorer, EntailmentScorer
    from .concepts.scoring import score_concepts
    from .data.demo import load_demo_data
    from .data.loading import load_table
    from .training.arguments import CBTrainingArguments
    from .training.sparse_head import fit_head
    from .training.trainer import CBTrainer

__version__ = "0.1.0"

__all__ = [
    "CBLLMCausalLMConfig",
    "CBLLMForCausalLM",
    "CBLLMForSequenceClassification",
    "CBLLMSequenceClassificationConfig",
    "CBTrainer",
    "CBTrainingArguments",
    "ChatEndpoint",
    "ChatModel",
    "Concept",
    "ConceptSet",
    "CosineScorer",
    "EntailmentScorer",
    "fit_head",
    "load_demo_data",
    "load_table",
    "propose_concepts",
    "score_concepts",
]

# Loaded on first use, so that serving a model does not pay for datasets, peft and the Trainer.
_LAZY_MODULES = {
    "CBTrainer": ".training.trainer",
    "CBTrainingArguments": ".training.arguments",
    "ChatEndpoint": ".concepts.endpoint",
    "ChatModel": ".concepts.chat",
    "ConceptSet": ".concepts.concept_set",
    "CosineScorer": ".concepts.scorers",
    "EntailmentScorer": ".concepts.scorers",
    "fit_head": ".training.sparse_head",
    "load_demo_data": ".data.demo",
    "load_table": ".data.loading",
    "propose_concepts": ".concepts.proposing",
    "score_concepts": ".concepts.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

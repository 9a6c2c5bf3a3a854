"""Concept bottleneck models as ordinary Hugging Face models. Importing this package registers its Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .models import (
    CBLLMCausalLMConfig,
    CBLLMForCausalLM,
    CBLLMForSequenceClassification,
    CBLLMSequenceClassificationConfig,
    Concept,
    VIRALConfig,
    VIRALForImageClassification,
)

if TYPE_CHECKING:
    from .analysis.audit import audit
    from .analysis.evaluate_metrics import load_metric
    from .analysis.explaining import explain
    from .analysis.overview import explain_model
    from .analysis.pipelines import pipeline
    from .analysis.streaming import stream
    from .concepts.captions import Captioner
    from .concepts.chat import ChatModel
    from .concepts.concept_set import ConceptSet
    from .concepts.endpoint import ChatEndpoint
    from .concepts.picture_embeddings import embed_pictures
    from .concepts.proposing import propose_concepts
    from .concepts.rationales import select_rationales
    from .concepts.scorers import CosineScorer, EntailmentScorer
    from .concepts.scoring import score_concepts
    from .data.archives import load_archive
    from .data.demo import load_demo_data
    from .data.loading import load_table
    from .data.picture_loading import load_pictures
    from .export import export_onnx
    from .metrics import (
        accuracy,
        calibration_error,
        compute_metrics,
        concept_agreement,
        concept_auc,
        concept_consistency,
        macro_f1,
    )
    from .training.arguments import CBTrainingArguments
    from .training.sparse_head import fit_head
    from .training.trainer import CBTrainer

__version__ = "0.2.0"

__all__ = [
    "CBLLMCausalLMConfig",
    "CBLLMForCausalLM",
    "CBLLMForSequenceClassification",
    "CBLLMSequenceClassificationConfig",
    "CBTrainer",
    "CBTrainingArguments",
    "Captioner",
    "ChatEndpoint",
    "ChatModel",
    "Concept",
    "ConceptSet",
    "CosineScorer",
    "EntailmentScorer",
    "VIRALConfig",
    "VIRALForImageClassification",
    "accuracy",
    "audit",
    "calibration_error",
    "compute_metrics",
    "concept_agreement",
    "concept_auc",
    "concept_consistency",
    "embed_pictures",
    "explain",
    "explain_model",
    "export_onnx",
    "fit_head",
    "load_archive",
    "load_demo_data",
    "load_metric",
    "load_pictures",
    "load_table",
    "macro_f1",
    "pipeline",
    "propose_concepts",
    "score_concepts",
    "select_rationales",
    "stream",
]

# Loaded on first use, so that serving a model does not pay for datasets, peft and the Trainer.
_LAZY_MODULES = {
    "CBTrainer": ".training.trainer",
    "CBTrainingArguments": ".training.arguments",
    "Captioner": ".concepts.captions",
    "ChatEndpoint": ".concepts.endpoint",
    "ChatModel": ".concepts.chat",
    "ConceptSet": ".concepts.concept_set",
    "CosineScorer": ".concepts.scorers",
    "EntailmentScorer": ".concepts.scorers",
    "accuracy": ".metrics",
    "audit": ".analysis.audit",
    "calibration_error": ".metrics",
    "compute_metrics": ".metrics",
    "concept_agreement": ".metrics",
    "concept_auc": ".metrics",
    "concept_consistency": ".metrics",
    "embed_pictures": ".concepts.picture_embeddings",
    "explain": ".analysis.explaining",
    "explain_model": ".analysis.overview",
    "export_onnx": ".export",
    "fit_head": ".training.sparse_head",
    "load_archive": ".data.archives",
    "load_demo_data": ".data.demo",
    "load_metric": ".analysis.evaluate_metrics",
    "load_pictures": ".data.picture_loading",
    "load_table": ".data.loading",
    "macro_f1": ".metrics",
    "pipeline": ".analysis.pipelines",
    "propose_concepts": ".concepts.proposing",
    "score_concepts": ".concepts.scoring",
    "select_rationales": ".concepts.rationales",
    "stream": ".analysis.streaming",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""The models, and their registration with the Auto classes.

The other files here are copied beside every saved model. They must stay flat siblings, import each other only as
`from .name import x`, and need nothing but torch and transformers.
"""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)

from .concept import Concept
from .configuration_cbllm import CBLLMCausalLMConfig, CBLLMSequenceClassificationConfig
from .configuration_viral import VIRALConfig
from .modeling_cbllm_causal_lm import CBLLMForCausalLM
from .modeling_cbllm_classifier import CBLLMForSequenceClassification
from .modeling_viral import VIRALForImageClassification

for _model, _task in (
    (CBLLMForSequenceClassification, AutoModelForSequenceClassification),
    (CBLLMForCausalLM, AutoModelForCausalLM),
    (VIRALForImageClassification, AutoModelForImageClassification),
):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModel.register(_model.config_class, _model, exist_ok=True)
    _task.register(_model.config_class, _model, exist_ok=True)
    # These two make `save_pretrained` copy the code.
    _model.config_class.register_for_auto_class()
    _model.register_for_auto_class(_task.__name__)

__all__ = [
    "CBLLMCausalLMConfig",
    "CBLLMForCausalLM",
    "CBLLMForSequenceClassification",
    "CBLLMSequenceClassificationConfig",
    "Concept",
    "VIRALConfig",
    "VIRALForImageClassification",
]

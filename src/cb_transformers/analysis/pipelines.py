"""The stock pipelines, with `intervene`."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers import ImageClassificationPipeline, Pipeline, TextClassificationPipeline, TextGenerationPipeline

from .reading import concept_model


class _Intervening(Pipeline):
    def _sanitize_parameters(self, intervene: Any = None, **kwargs: Any) -> tuple[dict[str, Any], ...]:
        preprocess, forward, postprocess = super()._sanitize_parameters(**kwargs)
        if intervene is None:
            return preprocess, forward, postprocess
        if not isinstance(intervene, str | Mapping):
            raise ValueError(
                "A pipeline makes batches of its own, so `intervene` must be a name or one mapping for all inputs, "
                f"got a {type(intervene).__name__}. For one per row, call the model or `cbt.explain`."
            )
        return preprocess, forward | {"intervene": intervene}, postprocess


class ConceptTextClassificationPipeline(_Intervening, TextClassificationPipeline):
    def preprocess(self, inputs: Any, **tokenizer_kwargs: Any) -> Any:
        return super().preprocess(inputs, **({"truncation": True} | tokenizer_kwargs))

    def _forward(self, model_inputs: Any, intervene: Any = None) -> Any:
        return self.model(**model_inputs, intervene=intervene)


class ConceptImageClassificationPipeline(_Intervening, ImageClassificationPipeline):
    def _forward(self, model_inputs: Any, intervene: Any = None) -> Any:
        return self.model(**model_inputs, intervene=intervene)


class ConceptTextGenerationPipeline(_Intervening, TextGenerationPipeline):
    """The stock class passes `intervene` on, but would hand a list of rows to each of its batches."""


PIPELINES = {
    "text-classification": ("AutoModelForSequenceClassification", ConceptTextClassificationPipeline),
    "image-classification": ("AutoModelForImageClassification", ConceptImageClassificationPipeline),
    "text-generation": ("AutoModelForCausalLM", ConceptTextGenerationPipeline),
}
LOADER_KEYWORDS = ("revision", "token", "device_map", "dtype")


def pipeline(task: str | None = None, model: Any = None, **kwargs: Any) -> Pipeline:
    """`transformers.pipeline` for a concept bottleneck model. It takes `intervene`, here or with each call.

    Args:
        task: "text-classification", "image-classification" or "text-generation"; by default the model's.
        model: A folder, a Hub name or a loaded model.
    """
    if model is None:
        raise ValueError("Pass `model`: there is no default concept bottleneck model.")
    if not isinstance(model, transformers.PreTrainedModel) and not hasattr(model, "peft_config"):
        loading = {name: kwargs.pop(name) for name in LOADER_KEYWORDS if name in kwargs}
        kwargs.pop("trust_remote_code", None)  # the installed classes serve
        model = transformers.AutoModel.from_pretrained(
            model, trust_remote_code=False, **loading, **kwargs.pop("model_kwargs", {})
        )
    model = concept_model(model, "pipeline")
    own = next(name for name, (auto_class, _) in PIPELINES.items() if auto_class == model.task_auto_class)
    if task not in (None, own) and (task, own) != ("sentiment-analysis", "text-classification"):
        raise ValueError(f"The task of a {type(model).__name__} is {own!r}, not {task!r}.")
    kwargs.setdefault("image_processor" if own == "image-classification" else "tokenizer", model.processing_class)
    return transformers.pipeline(own, model, pipeline_class=PIPELINES[own][1], **kwargs)

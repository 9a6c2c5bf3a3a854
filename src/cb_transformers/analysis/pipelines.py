"""The stock pipelines, with `intervene`."""

import os
from typing import Any

import transformers
from transformers import ImageClassificationPipeline, Pipeline, TextGenerationPipeline

from ..models.classifier_pipelines import ClassifierPipeline, ConceptTextClassificationPipeline, InterveningPipeline
from ..models.tokenization import HUB_KEYWORDS
from .reading import concept_model


class ConceptImageClassificationPipeline(ClassifierPipeline, ImageClassificationPipeline):
    """The stock class refuses `intervene`."""


class ConceptTextGenerationPipeline(InterveningPipeline, TextGenerationPipeline):
    """The stock class passes `intervene` on, but would hand a list of rows to each of its batches."""


PIPELINES = {
    "text-classification": ("AutoModelForSequenceClassification", ConceptTextClassificationPipeline),
    "image-classification": ("AutoModelForImageClassification", ConceptImageClassificationPipeline),
    "text-generation": ("AutoModelForCausalLM", ConceptTextGenerationPipeline),
}
LOADER_KEYWORDS = (*HUB_KEYWORDS, "config", "device_map", "dtype", "torch_dtype")
PROCESSOR_KEYWORDS = ("tokenizer", "image_processor", "feature_extractor", "video_processor", "processor", "use_fast")


def pipeline(task: Any = None, model: Any = None, **kwargs: Any) -> Pipeline:
    """`transformers.pipeline` for a concept bottleneck model. It takes `intervene`, here or with each call.

    Args:
        task: "text-classification", "image-classification" or "text-generation"; by default the model's.
        model: A folder, a Hub name or a loaded model. A loaded one may stand first, in the place of `task`.
    """
    if model is None and not isinstance(task, str):
        task, model = None, task
    if model is None:
        raise ValueError("Pass `model`: there is no default concept bottleneck model.")
    kwargs.pop("trust_remote_code", None)  # the installed classes serve
    if isinstance(model, str | os.PathLike):
        loading = {name: kwargs.pop(name) for name in LOADER_KEYWORDS if name in kwargs}
        loading |= kwargs.pop("model_kwargs", None) or {}
        model = transformers.AutoModel.from_pretrained(model, trust_remote_code=False, **loading)
        if loading.get("device_map") is not None and not getattr(model, "hf_device_map", None):
            kwargs.setdefault("device", model.device)  # or the pipeline would move it to the first GPU
    model = concept_model(model, "pipeline")
    own = next(name for name, (auto_class, _) in PIPELINES.items() if auto_class == model.task_auto_class)
    if task not in (None, own) and (task, own) != ("sentiment-analysis", "text-classification"):
        raise ValueError(f"The task of a {type(model).__name__} is {own!r}, not {task!r}.")
    processor = "image_processor" if own == "image-classification" else "tokenizer"
    # `transformers.pipeline` would take these, and do nothing with them.
    idle = {*LOADER_KEYWORDS, "model_kwargs", *PROCESSOR_KEYWORDS} - {processor}
    if given := [name for name, value in kwargs.items() if name in idle and value is not None]:
        raise TypeError(f"`{given[0]}` does not apply to the pipeline of a loaded {type(model).__name__}.")
    kwargs.setdefault(processor, model.processing_class)
    return transformers.pipeline(own, model, pipeline_class=PIPELINES[own][1], **kwargs)

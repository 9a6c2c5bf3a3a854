"""Pipelines that honor `intervene` and a multi-label model's thresholds, also behind `transformers.pipeline`."""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import Pipeline, PreTrainedTokenizerBase, TextClassificationPipeline
from transformers.pipelines import PIPELINE_REGISTRY

TOKENIZER_KEYWORDS = {*inspect.signature(PreTrainedTokenizerBase.__call__).parameters, "split_special_tokens"}


class InterveningPipeline(Pipeline):
    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], ...]:
        # None is passed on too, since in a call it takes back what the pipeline was built with.
        own = {"intervene": kwargs.pop("intervene")} if "intervene" in kwargs else {}
        if not isinstance(own.get("intervene"), str | Mapping | None):
            raise ValueError(
                "A pipeline makes batches of its own, so `intervene` must be a name or one mapping for all inputs, "
                f"got a {type(own['intervene']).__name__}. For one per row, call the model or `cbt.explain`."
            )
        preprocess, forward, postprocess = super()._sanitize_parameters(**kwargs)
        return preprocess, forward | own, postprocess

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The stock classes take any sequence but a list for one input, and fail on an empty one.
        if args and not isinstance(args[0], str) and (isinstance(args[0], Sequence) or _is_column(args[0])):
            args = (list(args[0]), *args[1:])
            if not args[0]:
                return []
        return super().__call__(*args, **kwargs)


def _is_column(inputs: Any) -> bool:
    return getattr(inputs, "ndim", None) == 1


class ClassifierPipeline(InterveningPipeline):
    def _forward(self, model_inputs: Any, intervene: Any = None) -> Any:
        return self.model(**model_inputs, intervene=intervene)

    def postprocess(self, model_outputs: Any, **settings: Any) -> Any:
        """Unless `top_k` asks for a ranking, a multi-label model gives the labels that pass their thresholds."""
        config = self.model.config
        if not config.multi_label or "top_k" in settings:
            return super().postprocess(model_outputs, **settings)
        applies = model_outputs["logits"][0].float().sigmoid() > self.model.bottleneck.thresholds.cpu()
        passed = {name for name, is_on in zip(config.class_names, applies.tolist(), strict=True) if is_on}
        settings |= self._sanitize_parameters(top_k=config.num_labels)[2]
        return [each for each in super().postprocess(model_outputs, **settings) if each["label"] in passed]


class ConceptTextClassificationPipeline(ClassifierPipeline, TextClassificationPipeline):
    def __init__(self, **kwargs: Any) -> None:
        kwargs.pop("local_files_only", None)  # `transformers.pipeline` has used it, and passes it on
        super().__init__(**kwargs)
        self.ranks = "top_k" in kwargs

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], ...]:
        preprocess, forward, postprocess = super()._sanitize_parameters(**kwargs)
        # The stock class hands all that it does not know to the tokenizer, which ignores it.
        if unknown := [name for name in preprocess if name not in TOKENIZER_KEYWORDS]:
            raise TypeError(f"The pipeline got an unexpected keyword argument {unknown[0]!r}.")
        return preprocess, forward, postprocess

    def preprocess(self, inputs: Any, **tokenizer_kwargs: Any) -> Any:
        return super().preprocess(inputs, **({"truncation": True} | tokenizer_kwargs))

    def postprocess(self, model_outputs: Any, **settings: Any) -> Any:
        """Each label says whether it is `named`. An abstention is one entry whose label and score are None."""
        found, named = super().postprocess(model_outputs, **settings), bool(model_outputs["named"].item())
        entries = found if isinstance(found, list) else [found]
        if self.model.config.named_only and not named:
            entries = [{"label": None, "score": None}]
        entries = [each | {"named": named} for each in entries]
        return entries if isinstance(found, list) else entries[0]

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        found = super().__call__(inputs, **kwargs)
        # One text gives one flat list of labels, as it does with `top_k`.
        is_nested = isinstance(inputs, str) and found and isinstance(found[0], list)
        return found[0] if is_nested and not self.ranks else found


def register_text_pipeline(model_type: str) -> None:
    """Have `transformers.pipeline` build our class for this type of model, and for all others what it built before.

    The stock class drops `intervene`. `custom_pipelines` in the config would make every user trust remote code, and
    `register_pipeline` would warn, and write our code beside other people's models.
    """
    entry = PIPELINE_REGISTRY.supported_tasks["text-classification"]
    former: Any = pkgutil.resolve_name(entry["impl"]) if isinstance(entry["impl"], str) else entry["impl"]

    class ByModelType(former):
        def __new__(cls, model: Any, **kwargs: Any) -> Any:
            chosen = ConceptTextClassificationPipeline if model.config.model_type == model_type else former
            return chosen(model=model, **kwargs)

    PIPELINE_REGISTRY.supported_tasks["text-classification"] = entry | {"impl": ByModelType}

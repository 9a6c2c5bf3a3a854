"""The metrics as `evaluate` metrics. They need no Hub."""

from typing import Any

from datasets import Features, List, Value

from .. import metrics

INDEX, VECTOR = Value("int64"), List(Value("float64"))
# For each, the types of `predictions` and `references` that it takes.
METRICS = {
    "accuracy": [(INDEX, INDEX), (VECTOR, VECTOR)],
    "macro_f1": [(INDEX, INDEX), (VECTOR, VECTOR)],
    "calibration_error": [(VECTOR, INDEX), (VECTOR, VECTOR)],
    "concept_auc": [(VECTOR, VECTOR)],
    "concept_agreement": [(VECTOR, VECTOR)],
    "concept_consistency": [(VECTOR, VECTOR)],
}


def load_metric(name: str, **kwargs: Any) -> Any:
    """The function of that name as an `evaluate.Metric`, whose `predictions` and `references` it takes.

    Args:
        **kwargs: As in `evaluate.load`, such as `keep_in_memory`.
    """
    if name not in METRICS:
        raise ValueError(f"Unknown metric {name!r}. Choose among {list(METRICS)}.")
    try:
        import evaluate
    except ImportError as error:
        raise ImportError("`load_metric` needs evaluate: pip install 'cb-transformers[evaluate]'") from error
    function = getattr(metrics, name)

    def info(self: Any) -> Any:
        features = [Features(predictions=first, references=second) for first, second in METRICS[name]]
        return evaluate.MetricInfo(function.__doc__, "", features)

    def compute(self: Any, predictions: Any, references: Any, **settings: Any) -> dict[str, float]:
        return {name: function(list(predictions), list(references), **settings)}

    # `evaluate` names a metric after its class.
    return type(name.title().replace("_", ""), (evaluate.Metric,), {"_info": info, "_compute": compute})(**kwargs)

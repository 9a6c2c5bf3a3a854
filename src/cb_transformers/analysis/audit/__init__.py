"""`audit`: how far a model's explanations deserve trust."""

from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel

from ...concepts.scorers import CosineScorer
from ...concepts.scoring import scored_texts
from ...data.columns import require_dataset
from ...data.tokens import choose_tokenizer
from ...training.rows import sample_rows, with_array
from ...training.sampling import Prompts
from ..decisions import UNSUPERVISED
from ..language_reading import language_batches, read_language
from ..overview import overview
from ..reading import concept_model, reads_pictures, shown_rows, writes_text
from .classifier import Rows, measure_concepts, measure_decisions
from .controls import CONTROLS, measure_controls
from .figures import Audit, exact
from .language import FEWEST_PROBED_ROWS, concept_labels, measure_perplexity, measure_reading, original_backbone
from .steering import STEERING_FIGURES, Judge, measure_steering
from .truth import measure_truth

TOP_EXAMPLES = 3
TRAINING_ROWS_PER_ROW = 2


def audit(
    model: PreTrainedModel,
    data: Dataset,
    *,
    train_data: Dataset | None = None,
    processing_class: Any = None,
    scorer: Any = "auto",
    budget: int = 2000,
    samples: int = 32,
    backbone: Any = None,
    max_rows: int = 2000,
    text_column: str = "text",
    image_column: str = "image",
    label_column: str = "label",
    seed: int = 0,
) -> Audit:
    """Measure a model on rows that it did not train on. Each figure has an interval and a plain sentence.

    The result prints as text, shows in a notebook, and has `to_dict()`, `save_html(path)` and `flags`. The figures are
    also noted in `model.config`, so that the next save puts them in the model card.

    Args:
        data: Labelled rows. Columns named after concepts, or `concept_labels`, are your own labels for those.
        train_data: Rows on which to fit a classifier's controls, or a language model's judge.
        scorer: What judges where `data` has no concept labels, or None for nothing. For texts, as in `score_concepts`
            or an entailment model's name; for pictures, a dual encoder's name. For a language model, the name of the
            sentence-embedding model under the judge of its samples.
        budget: The text-concept pairs that the scorer reads, besides each concept's top rows.
        samples: Language model: the texts sampled per concept, kind of prompt and strength. 0 samples none.
        backbone: Language model: the model from before training, or its name; by default the recorded one.
        max_rows: Of more rows than this, a fixed sample is read; of `train_data`, twice as many.
    """
    model = concept_model(model, "audit", processing_class)
    if max_rows < 2 or budget < 1 or samples < 0:
        raise ValueError(
            f"`max_rows`, `budget` and `samples` must be at least 2, 1 and 0: {max_rows, budget, samples}."
        )
    require_dataset(data)
    data = sample_rows(data, max_rows)
    if train_data is not None:
        require_dataset(train_data)
        train_data = sample_rows(train_data, TRAINING_ROWS_PER_ROW * max_rows)
    report, column = Audit(len(data)), image_column if reads_pictures(model) else text_column
    if not model.config.concepts_supervised:
        report.add("concepts_supervised", exact(0), UNSUPERVISED, flagged=True)

    if writes_text(model):
        tokenizer, columns = choose_tokenizer(model, processing_class), (text_column, label_column)
        _audit_language(report, model, tokenizer, data, train_data, columns, scorer, samples, backbone, seed)
    else:
        test = Rows.read(model, data, column, label_column, processing_class)
        measure_decisions(report, test)
        if train_data is None:
            report.skip("It is fitted on training rows, and none were given.", *CONTROLS)
        else:
            measure_controls(report, test, Rows.read(model, train_data, column, label_column, processing_class), seed)
        measure_truth(report, test, scorer, budget, seed)
        measure_concepts(report, test)
        report.overview = overview(model, None, TOP_EXAMPLES, test.reading.concepts, shown_rows(model, data, column))
    model.record_figures(report.figure_dicts(), f"an audit on {len(data):,} rows")
    return report


def _audit_language(
    report: Audit,
    model: PreTrainedModel,
    tokenizer: Any,
    data: Dataset,
    train_data: Dataset | None,
    columns: tuple[str, str],
    scorer: Any,
    samples: int,
    backbone: Any,
    seed: int,
) -> None:
    labels, batches = concept_labels(model, data, *columns), language_batches(model, tokenizer, data, columns[0])
    backbone = original_backbone(report, model, backbone)
    measure_perplexity(report, model, backbone, batches)
    reading = read_language(model, batches)
    report.overview = overview(model, tokenizer, TOP_EXAMPLES, reading.concepts, scored_texts(data, columns[0]))
    if labels.isnan().all():
        missing = ("concept_auc", "linear_leakage", "nonlinear_leakage", *STEERING_FIGURES)
        return report.skip("The data has no concept labels. Add your own, or use `score_concepts`.", *missing)
    measure_reading(report, model, reading, labels)

    taught = data if train_data is None else train_data
    taught_labels = concept_labels(model, taught, *columns)
    if not samples or scorer is None:
        return report.skip("No samples were to be drawn, or no judge was to be used.", *STEERING_FIGURES)
    if (~taught_labels.isnan()).any(1).sum() < FEWEST_PROBED_ROWS:
        return report.skip(f"The judge needs {FEWEST_PROBED_ROWS} labelled rows.", *STEERING_FIGURES)
    embedder = (
        CosineScorer() if scorer == "auto" else scorer if isinstance(scorer, CosineScorer) else CosineScorer(scorer)
    )
    try:
        judge = Judge(embedder, scored_texts(taught, columns[0]), taught_labels, model.config.exclusive)
    except OSError as error:
        if scorer != "auto":
            raise
        return report.skip(f"The judge's model did not load: {error}", *STEERING_FIGURES)
    source = Prompts(model, tokenizer, with_array(batches.rows, "concept_labels", labels.numpy()), seed)
    measure_steering(report, model, tokenizer, source, judge, model if backbone is None else backbone, samples)

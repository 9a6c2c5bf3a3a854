"""The calls on a trained model. Each finds the model's task, and leaves to it what differs."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from datasets import Dataset
from peft import PeftConfig
from transformers import AutoConfig, AutoModel, Pipeline, PreTrainedTokenizerBase

from .data.columns import require_dataset
from .data.corrections import read_corrections, write_corrections
from .data.loading import ANY_SPLIT
from .data.rows import ClassWeights, sample_rows
from .data.sources import Source, require_model_name
from .data.table import TableFormat
from .files import refuse_existing
from .hardware import choose_device, has_fast_bfloat16
from .modeling.bottleneck import Intervention, RowIntervention
from .modeling.checkpoints import HUB_KEYWORDS, finish_save
from .pretrained import CBLLMForCausalLM, ConceptClassifier
from .pretrained.sharing import ConceptModel
from .reports.audit import Audit, AuditSettings, exact
from .reports.contact_sheet import ContactSheet
from .reports.decisions import UNSUPERVISED
from .reports.overview import Overview
from .reports.streaming import Prompt, Step
from .tasks import task_class, task_of
from .tasks.arguments import CBTrainingArguments
from .tasks.base import Prediction, Task
from .trainer import CBTrainer

OVERVIEW_ROWS = 2000

TRAINING_ROWS_PER_ROW = 2

PIPELINE_LOADER_KEYWORDS = (*HUB_KEYWORDS, "config", "device_map", "dtype", "torch_dtype")
PROCESSOR_KEYWORDS = ("tokenizer", "image_processor", "feature_extractor", "video_processor", "processor", "use_fast")


def load_model(name: str | os.PathLike, device: str | None = None) -> ConceptModel:
    """`AutoModel.from_pretrained`, which runs no saved code and refuses any but a concept bottleneck model.

    Args:
        name: A folder or a Hub name.
        device: Such as "cpu" or "cuda:1"; by default the best at hand.

    Returns:
        The model, on the device.

    Example:
        ```python
        model = cbt.load_model("out")
        ```
    """
    finish_save(name := require_model_name(name))
    where = name
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        where = PeftConfig.from_pretrained(name).base_model_name_or_path or name
    if task_class(config := AutoConfig.from_pretrained(where, trust_remote_code=False)) is None:
        raise ValueError(f"{name} is a {config.model_type!r} model, not a concept bottleneck model.")
    chosen = choose_device(device)
    # A backbone that was saved by others is often in bfloat16.
    is_slow = getattr(config, "recipe", None) == "frozen" and chosen.type == "cpu" and not has_fast_bfloat16(chosen)
    return AutoModel.from_pretrained(name, trust_remote_code=False, dtype="float32" if is_slow else "auto").to(chosen)


def load_rows(
    model: ConceptModel, data: Source, *, held_out: bool = False, attribute_labels: Any = None, **table: Any
) -> Dataset:
    """Read labeled rows for a trained model, as `audit` and `fit_head` take them.

    Args:
        model: A trained concept bottleneck model.
        data: A path, a Hub name, a `Dataset` or a `DataFrame`.
        held_out: Whether to take the test or validation split, if there is one, and not the training split.
        attribute_labels: For images, a table with a column per attribute.
        **table: The fields of `TableFormat`, such as `text_column` and `sheet`.

    Returns:
        The inputs, the labels, and any labels for the model's concepts.

    Example:
        ```python
        print(cbt.audit(model, cbt.load_rows(model, "test.csv")))
        ```
    """
    form = TableFormat(**table)
    return task_of(model, "load_rows").load_rows(
        data, form, form.splits(ANY_SPLIT if held_out else ["train"]), attribute_labels
    )


def predict(
    model: ConceptModel,
    data: Source,
    *,
    intervene: str | RowIntervention | None = None,
    top: int | None = 5,
    words: bool = False,
    flip: bool = False,
    named_only: bool | None = None,
    id_column: str | None = None,
    **table: Any,
) -> Iterator[Prediction]:
    """Classify a table or a folder of any size, a row at a time and in order.

    Args:
        model: A text or image classifier.
        data: A path, a Hub name, a `Dataset`, a `DataFrame` or a list of texts.
        intervene: The concepts to set in every row.
        top: The most concepts to list.
        words: Whether to find the words that raised each concept, which is slow.
        flip: Whether to find the fewest changes that lead to another answer.
        named_only: Whether to give no label where the concepts did not decide; by default as the model was trained.
        id_column: The column that identifies a row, in place of its text.
        **table: The fields of `TableFormat`, such as `text_column` and `sheet`.

    Returns:
        For each row, its `id`, `text` or `path` in a mapping, and its explanation. That is None for a row without a
        text, and for an image that cannot be read, which also raises `UnreadInputsError` at the end.

    Example:
        ```python
        for key, explanation in cbt.predict(model, "new.csv", id_column="ticket"):
            print(key["id"], explanation and explanation.label)
        ```
    """
    task = task_of(model, "predict")
    task.model.encode_intervention(intervene)  # refuses a bad one before any row is read
    settings = {"top": top, "words": words, "flip": flip, "named_only": named_only, "id_column": id_column}
    return task.predict(data, TableFormat(**table), intervene, **settings)


def explain(
    model: CBLLMForCausalLM,
    inputs: Any,
    *,
    processing_class: Any = None,
    intervene: Intervention | None = None,
    top: int | None = 5,
    label: str | int | None = None,
    against: str | int | None = None,
    words: bool | None = None,
    named_only: bool | None = None,
    prompt: Prompt | None = None,
    **template_kwargs: Any,
) -> Any:
    """Say which concepts decided. One input gives one explanation, and several give a list of them.

    Either prints as text, shows as HTML in a notebook, and has `to_dict()` and `save_html(path)`.

    Args:
        model: A trained concept bottleneck model.
        inputs: A text, an image or its path; a sequence, array or Series of them; or a data set with the column `text`
            or `image`. A language model also takes conversations, or the token ids that `generate` returned.
        processing_class: The tokenizer or image processor; by default the model's.
        intervene: As in `forward`. For generated text, pass what `generate` was given.
        top: The most concepts to list, or None for all.
        label: Classifiers: the class to explain, by default the likeliest.
        against: Classifiers: explain why `label` and not this class, by the difference of their logits.
        words: Text classifier: whether to find the words that raised each concept, which takes twelve backward passes
            for each. By default, only for a single text.
        named_only: Classifiers: whether to give no label where the concepts did not decide; by default as trained.
        prompt: Language model: what came before each text. It is read, but not explained.
        **template_kwargs: Language model: the chat template's keywords, as `stream` was given them.

    Returns:
        An explanation, or a list of them.

    Example:
        ```python
        print(cbt.explain(model, "The soup was cold.", top=3))
        ```
    """
    task = task_of(model, "explain", processing_class)
    known = task.template_keywords(template_kwargs)
    if unknown := [name for name in template_kwargs if name not in known]:
        raise TypeError(f"`{unknown[0]}` is no argument of `explain`, and no chat template of this model reads it.")
    settings = {"label": label, "against": against, "words": words, "named_only": named_only, "prompt": prompt}
    return task.explain(inputs, intervene, top, **settings, **template_kwargs)


def explain_model(
    model: ConceptModel, data: Dataset | None = None, *, processing_class: Any = None, top: int = 5
) -> Overview:
    """Each class's `top` concepts, or each concept's top tokens; and with `data`, each concept's `top` examples.

    It shows as an explanation does. Of a larger data set it reads a fixed sample of 2,000 rows.

    Args:
        model: A trained concept bottleneck model.
        data: Rows in which to look for examples.
        processing_class: The tokenizer or image processor; by default the model's.
        top: The most concepts for a class, and examples for a concept.

    Returns:
        An overview, which prints and saves as an explanation does.

    Example:
        ```python
        cbt.explain_model(model, rows).save_html("model.html")
        ```
    """
    return task_of(model, "explain_model", processing_class).overview(_sampled(data, OVERVIEW_ROWS), top)


def _sampled(data: Dataset | None, limit: int) -> Any:
    if data is not None:
        require_dataset(data)
    return data and sample_rows(data, limit)


def audit(
    model: ConceptModel,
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
        model: A trained concept bottleneck model.
        data: Labeled rows. Columns named after concepts, or `concept_labels`, are your own labels for those.
        train_data: Rows on which to fit a classifier's controls, or a language model's judge.
        processing_class: The tokenizer or image processor; by default the model's.
        scorer: What judges where `data` has no concept labels, or None for nothing. For texts, as in `score_concepts`
            or an entailment model's name; for images, a dual encoder's name. For a language model, the name of the
            sentence-embedding model under the judge of its samples.
        budget: The text-concept pairs that the scorer reads, besides each concept's top rows.
        samples: Language model: the texts sampled per concept, kind of prompt and strength. 0 samples none.
        backbone: Language model: the model from before training, or its name; by default the recorded one.
        max_rows: Of more rows than this, a fixed sample is read; of `train_data`, twice as many.
        text_column: The column of texts.
        image_column: The column of images.
        label_column: The column of labels.
        seed: The seed of every random choice.

    Returns:
        The figures, as an object that prints and saves.

    Example:
        ```python
        report = cbt.audit(model, test_rows, train_data=train_rows)
        print(report["accuracy"].value, report.flags)
        ```
    """
    task = task_of(model, "audit", processing_class)
    if max_rows < 2 or budget < 1 or samples < 0:
        raise ValueError(
            f"`max_rows`, `budget` and `samples` must be at least 2, 1 and 0: {max_rows, budget, samples}."
        )
    require_dataset(data)
    report = Audit(len(data := sample_rows(data, max_rows)))
    if not task.model.config.concepts_supervised:
        report.add("concepts_supervised", exact(0), UNSUPERVISED, flagged=True)
    column, train = _input_column(task, text_column, image_column), partial(_train_control, seed=seed)
    settings = AuditSettings(column, label_column, scorer, budget, samples, backbone, seed, train)
    task.audit(report, data, _sampled(train_data, TRAINING_ROWS_PER_ROW * max_rows), settings)
    if isinstance(task.model, ConceptModel):  # and not loaded from its saved code, which has no card
        task.model.record_figures(report.figure_dicts(), f"an audit on {len(data):,} rows")
    return report


def _input_column(task: Task, text_column: str, image_column: str) -> str:
    return {"text": text_column, "image": image_column}.get(task.input_name, task.input_name)


def _train_control(model: ConceptModel, rows: Dataset, seed: int) -> None:
    quiet: dict[str, Any] = {
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "dataloader_pin_memory": False,
    }
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        args = CBTrainingArguments(folder, device_name=str(model.device), seed=seed, **quiet)
        CBTrainer(model, args, train_dataset=rows).train()


def fit_head(
    model: ConceptModel,
    data: Dataset,
    *,
    processing_class: Any = None,
    penalty: float | None = None,
    concepts_per_class: int | None = None,
    class_weights: ClassWeights = None,
    eval_data: Dataset | None = None,
    text_column: str = "text",
    image_column: str = "image",
    label_column: str = "label",
    batch_size: int = 32,
) -> None:
    """Fit a classifier's head again, in place, on the concepts that it reads in `data`. The backbone does not change.

    The fit minimizes `cross-entropy + penalty * sum(0.99 * |w| + 0.01 / 2 * w^2)`, which leaves many weights at
    exactly 0. Past 100,000 rows it reads a fixed sample of that many. `data` must have every class. `penalty`,
    `concepts_per_class` and `class_weights` are by default those of the model's last fit.

    Args:
        model: A text or image classifier.
        data: Labeled rows.
        processing_class: The tokenizer or image processor; by default the model's.
        penalty: A higher one keeps fewer weights.
        concepts_per_class: The most concepts, for or against, on which a class's logit may depend.
        class_weights: "balanced", or a weight by class name.
        eval_data: The rows on which to choose the margin of a named decision, and any thresholds; by default `data`.
        text_column: The column of texts.
        image_column: The column of images.
        label_column: The column of labels.
        batch_size: The most texts to read at once.

    Example:
        ```python
        model.remove_concepts("The text is long.")
        cbt.fit_head(model, rows, concepts_per_class=5)
        ```
    """
    task = task_of(model, "fit_head", processing_class)
    settings = {"penalty": penalty, "concepts_per_class": concepts_per_class, "class_weights": class_weights}
    task.refit(
        data,
        eval_data,
        (_input_column(task, text_column, image_column), label_column),
        batch_size=batch_size,
        **settings,
    )


def review(
    model: ConceptModel,
    data: Source,
    out: str | os.PathLike | None = None,
    *,
    count: int = 100,
    corrections: Source | None = None,
    html: str | os.PathLike | None = None,
    **table: Any,
) -> Dataset:
    """List the readings whose answers would teach a classifier most, as a corrections table to fill in.

    Args:
        model: A classifier.
        data: Its training rows, or others like them. Of more than 10,000, a fixed sample is read.
        out: A new CSV file to write the table to.
        count: How many questions to list.
        corrections: Earlier answers. They are not asked for again, and follow the questions.
        html: For images, a page to write, which shows those in question by concept, with their lines in `out`.
        **table: The fields of `TableFormat`, such as `text_column` and `sheet`.

    Returns:
        The columns `text`, `concept`, an empty `value`, and `evidence`, the clause in which to look first. For
        images, the first is `path`.

    Example:
        ```python
        cbt.review(model, "tickets.csv", "answers.csv", count=50)
        ```
    """
    task, form = task_of(model, "review"), TableFormat(**table)
    refuse_existing(out, "out")
    task.refuse({"html": task.input_name != "image" and html})
    if out is not None and Path(out).suffix.lower() != ".csv":
        raise ValueError(f"The table is written as CSV, so `out` must end in .csv, got {out}.")
    earlier = [] if corrections is None else read_corrections(corrections, form.encoding, task.input_name)
    rows = task.review(inputs := task.load_inputs(data, form)[0], count, earlier)
    if not rows:
        raise ValueError("All of the model's concepts are removed, so there is nothing to review.")
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        write_corrections(out, list(rows[0]), (list(row.values()) for row in rows), form.encoding)
    if html is not None:
        ContactSheet(inputs, rows).save_html(html)
    return Dataset.from_list(rows)


def stream(
    model: CBLLMForCausalLM,
    prompt: Prompt = "",
    *,
    processing_class: PreTrainedTokenizerBase | None = None,
    intervene: Intervention | None = None,
    **generate_kwargs: Any,
) -> Iterator[Step]:
    """Continue `prompt`, and yield each piece of text as it comes. Leaving the loop stops the generation.

    Args:
        model: A concept bottleneck language model.
        prompt: A text or a list of messages. For a model that trained on chats, a text is the user's message.
        processing_class: The tokenizer or image processor; by default the model's.
        intervene: The concepts to set, as in `forward`.
        **generate_kwargs: As in `generate`. Unless a length is set, there are up to 64 new tokens. Those that the chat
            template reads, such as `tools` and `enable_thinking`, go to it.

    Returns:
        The pieces, each with its `text`, `concepts` and `token_ids`.

    Example:
        ```python
        for step in cbt.stream(model, "Yesterday we", intervene="Sports"):
            print(step.text, end="")
        ```
    """
    return task_of(model, "stream", processing_class).stream(prompt, intervene, generate_kwargs)


def export_onnx(model: ConceptClassifier, path: str | os.PathLike) -> None:
    """Write a classifier as an ONNX graph, for any batch size and any length of text.

    Its inputs are `input_ids` and `attention_mask`, or `pixel_values`; and `intervene`, of the shape
    `(batch, concepts)`, with NaN for "leave alone". Its outputs are `logits` and `concepts` and, if the model has
    a plain head, `named` and `evidence_tokens`. The names of the concepts and labels are in its metadata, as JSON.

    Args:
        model: A text or image classifier in float32.
        path: The file to write.

    Example:
        ```python
        cbt.export_onnx(model, "model.onnx")
        ```
    """
    task_of(model, "export_onnx").export(path)


def pipeline(task: Any = None, model: Any = None, **kwargs: Any) -> Pipeline:
    """`transformers.pipeline` for a concept bottleneck model. It takes `intervene`, here or with each call.

    Args:
        task: "text-classification", "image-classification" or "text-generation"; by default the model's.
        model: A folder, a Hub name or a loaded model. A loaded one may stand first, in the place of `task`.
        **kwargs: As in `transformers.pipeline`, and `intervene`.

    Returns:
        A pipeline of the model's task.

    Example:
        ```python
        classify = cbt.pipeline(model)
        classify("The soup was cold.", intervene={"The food was bad.": "off"})
        ```
    """
    if model is None and not isinstance(task, str):
        task, model = None, task
    if model is None:
        raise ValueError("Pass `model`: there is no default concept bottleneck model.")
    kwargs.pop("trust_remote_code", None)  # the installed classes serve
    if isinstance(model, str | os.PathLike):
        loading = {name: kwargs.pop(name) for name in PIPELINE_LOADER_KEYWORDS if name in kwargs}
        loading |= kwargs.pop("model_kwargs", None) or {}
        model = transformers.AutoModel.from_pretrained(model, trust_remote_code=False, **loading)
        if loading.get("device_map") is not None and not getattr(model, "hf_device_map", None):
            kwargs.setdefault("device", model.device)  # or the pipeline would move it to the first GPU
    kind = task_of(model, "pipeline")
    model, own, processor = kind.model, kind.model_class.pipeline_tag, kind.processor_keyword
    if kind.pipeline_class is None:
        raise kind.inapplicable("`pipeline` needs a model that has one")
    if task not in (None, own) and (task, own) != ("sentiment-analysis", "text-classification"):
        raise ValueError(f"The task of a {type(model).__name__} is {own!r}, not {task!r}.")
    # `transformers.pipeline` would take these, and do nothing with them.
    idle = {*PIPELINE_LOADER_KEYWORDS, "model_kwargs", *PROCESSOR_KEYWORDS} - {processor}
    if given := [name for name, value in kwargs.items() if name in idle and value is not None]:
        raise TypeError(f"`{given[0]}` does not apply to the pipeline of a loaded {type(model).__name__}.")
    kwargs.setdefault(processor, model.processing_class)
    return transformers.pipeline(own, model, pipeline_class=kind.pipeline_class, **kwargs)

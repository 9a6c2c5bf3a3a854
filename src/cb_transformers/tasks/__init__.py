"""All that differs among the kinds of model, and finding the task of a model or of a user's data."""

from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel

from .base import Setup, Task
from .generation import GenerationTask
from .image_classification import ImageClassificationTask
from .options import TrainOptions
from .regression import RegressionTask
from .text_classification import TextClassificationTask

TASKS: list[type[Task]] = [TextClassificationTask, RegressionTask, ImageClassificationTask, GenerationTask]


def register_task(task: type[Task]) -> None:
    """Make `train`, `CBTrainer`, `explain` and the other calls work with another kind of model.

    Args:
        task: A subclass of `cb_transformers.tasks.base.Task`.

    Example:
        ```python
        cbt.register_task(MyTask)
        model = cbt.train("rows.csv", "out", task=MyTask.name)
        ```
    """
    TASKS[:] = [each for each in TASKS if (each.name, each.model_class) != (task.name, task.model_class)] + [task]


def task_class(config: Any) -> type[Task] | None:
    return next((task for task in reversed(TASKS) if hasattr(config, "model_type") and task.serves(config)), None)


def task_of(model: Any, caller: str, processing_class: Any = None) -> Task:
    """`model` may be inside a PEFT wrapper."""
    if (task := task_class(getattr(model, "config", None))) is None:
        raise TypeError(f"`{caller}` needs a concept bottleneck model, got {type(model).__name__}.")
    model = task_model(model)
    model.check_bottleneck()
    return task(model, processing_class)


def setup_for(source: Any, options: TrainOptions) -> Setup:
    """That of the task named in `options` which takes the rows of `source`."""
    if not (setups := [task.choose_setup(source, options) for task in TASKS if task.name == options.task]):
        raise ValueError(f"`task` must be one of {sorted({task.name for task in TASKS})}, got {options.task!r}.")
    stored = setups[0].read(source, options)
    return next(setup for setup in setups if setup.takes(stored))(source, stored, options)


def task_model(model: PreTrainedModel | PeftModel) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model

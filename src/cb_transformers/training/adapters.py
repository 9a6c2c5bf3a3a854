"""Saving an adapter with its bottleneck."""

import copy
from collections.abc import Sequence
from pathlib import Path

from peft import PeftModel, TaskType

from ..models.base_of_adapter import BASE, saved_base, write_base
from .peft_support import sharing_weights

TASK_TYPES = {"AutoModelForCausalLM": TaskType.CAUSAL_LM, "AutoModelForSequenceClassification": TaskType.SEQ_CLS}


def write_adapter(model: PeftModel, stage: Path, folder: str, repo_id: str | None, tags: Sequence[str]) -> None:
    """The body of a save that is bound for `folder`. A base that is not saved anywhere is written with it."""
    inner = model.get_base_model()
    if (origin := saved_base(inner)) is None:
        sharing_weights(model).unload().write_files(stage / BASE)
    model.save_pretrained(stage, save_embedding_layers=False)
    config = copy.deepcopy(model.active_peft_config)
    config.task_type, config.inference_mode = TASK_TYPES[inner.task_auto_class], True
    config.save_pretrained(stage)
    write_base(inner, origin, stage, folder, repo_id)
    inner.write_companions(stage, repo_id, tags=tags)

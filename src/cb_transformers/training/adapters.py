"""Saving an adapter that `AutoModel`, `AutoPeftModel...` and `PeftModel` all open."""

import copy
import os
from pathlib import Path

from peft import PeftModel, TaskType
from transformers import AutoConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

from ..models.saving import CARD, staged_save
from .peft_support import sharing_weights

BASE = "base"
TASK_TYPES = {"AutoModelForCausalLM": TaskType.CAUSAL_LM, "AutoModelForSequenceClassification": TaskType.SEQ_CLS}
# An adapter carries no config, so its base must agree on whatever changes how the model reads.
DECISIVE_FIELDS = ("concept_names", "concepts_supervised", "max_seq_length", "trained_on_chats", "window_frame")


def save_adapter(model: PeftModel, folder: str, repo_id: str | None) -> None:
    """The adapter names the saved model that this one was loaded from. Without such a one, it is written to `base`."""
    inner = model.get_base_model()
    base = _saved_base(inner)
    if repo_id is not None and (base is None or os.path.isdir(base)):
        raise ValueError(
            "An adapter on the Hub needs its base there. Push the merged model, or train the adapter on a concept "
            "bottleneck model that was loaded from the Hub, at the same `max_length`."
        )
    if base is not None and os.path.realpath(base) == os.path.realpath(folder):
        raise ValueError(f"The adapter would replace its own base in {folder}. Save it into another folder.")
    with staged_save(folder) as stage:
        if base is None:
            base = os.path.abspath(Path(folder, BASE))
            sharing_weights(model).unload().write_files(stage / BASE)
            (stage / BASE / CARD).unlink()
        model.save_pretrained(stage, save_embedding_layers=False)
        config = copy.deepcopy(model.active_peft_config)
        config.base_model_name_or_path, config.task_type = base, TASK_TYPES[inner.task_auto_class]
        config.inference_mode = True
        config.save_pretrained(stage)
        inner.write_companions(stage, repo_id)


def _saved_base(model: PreTrainedModel) -> str | None:
    source = model.loaded_from
    if source is None:
        return None
    try:
        # An adapter is put on its base's main branch. A cached file's path holds its commit.
        if cached_file(source, CONFIG_NAME) != cached_file(source, CONFIG_NAME, revision=model.loaded_revision):
            return None
        saved = AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    agrees = all(getattr(saved, name, None) == getattr(model.config, name, None) for name in DECISIVE_FIELDS)
    return source if agrees else None

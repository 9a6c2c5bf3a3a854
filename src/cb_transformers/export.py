"""Exporting a classifier to ONNX."""

import json
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from .analysis.reading import concept_model, reads_pictures, writes_text
from .models.backbone import evaluating
from .models.intervention import rule_from_values

OUTPUTS = ["logits", "concepts"]


class _Graph(nn.Module):
    def __init__(self, model: PreTrainedModel, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: list[Tensor], intervene: Tensor) -> tuple[Tensor, Tensor]:
        # A graph cannot raise, so a removed concept stays at 0 whatever is asked.
        rule = rule_from_values(intervene * self.model.bottleneck.kept)
        out = self.model(**dict(zip(self.names, inputs, strict=True)), intervene=rule)
        return out.logits, out.concepts


def export_onnx(model: PreTrainedModel, path: str | os.PathLike) -> None:
    """Write a classifier as an ONNX graph, for any batch size and any length of text.

    Its inputs are `input_ids` and `attention_mask`, or `pixel_values`; and `intervene`, of the shape
    `(batch, concepts)`, with NaN for "leave alone". Its outputs are `logits` and `concepts`. The names of the concepts
    and of the labels are in its metadata, as JSON.
    """
    model = concept_model(model, "export_onnx")
    if writes_text(model):
        raise ValueError("Only the two classifiers export to ONNX.")
    if getattr(model.config, "max_windows", 1) > 1:
        raise ValueError("A model that reads in windows cannot be exported: their number depends on the texts.")
    if model.dtype != torch.float32 or getattr(model, "is_quantized", False):
        raise ValueError("Export a model that was loaded with `dtype=torch.float32`, and without quantisation.")
    if find_spec("onnxscript") is None:
        raise ImportError("Exporting needs onnx and onnxscript: pip install 'cb-transformers[onnx]'")

    batch, tokens = torch.export.Dim("batch"), torch.export.Dim("tokens")
    inputs = {name: tensor.to(model.device) for name, tensor in _example(model).items()}
    shape = {0: batch} if reads_pictures(model) else {0: batch, 1: tokens}
    intervene = torch.full((2, model.config.num_concepts), torch.nan, device=model.device)
    with evaluating(model):
        program: Any = torch.onnx.export(
            _Graph(model, list(inputs)).eval(),
            (list(inputs.values()), intervene),
            input_names=[*inputs, "intervene"],
            output_names=OUTPUTS,
            dynamic_shapes=([shape] * len(inputs), {0: batch}),
            verbose=False,
        )
    facts = {"concept_names": model.config.concept_names, "labels": model.config.class_names}
    if model.bottleneck.thresholds is not None:
        facts["thresholds"] = model.bottleneck.thresholds.tolist()
    program.model.metadata_props.update({key: json.dumps(value) for key, value in facts.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    _save_whole(program, Path(path).resolve())


def _save_whole(program: Any, target: Path) -> None:
    """A large model's weights go into a second file, so `write_whole` does not serve."""
    try:
        with tempfile.TemporaryDirectory(prefix=".cb_writing", dir=target.parent) as folder:
            program.save(graph := Path(folder, target.name))
            for weights in set(Path(folder).iterdir()) - {graph}:
                target.unlink(missing_ok=True)  # the old graph must never meet the new weights
                weights.replace(target.with_name(weights.name))
            graph.replace(target)
    except OSError as error:
        raise type(error)(f"Cannot write {target}: {error.strerror or error}") from error


def _example(model: PreTrainedModel) -> dict[str, Tensor]:
    if not reads_pictures(model):
        mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
        return {"input_ids": torch.full_like(mask, 5), "attention_mask": mask}
    if model.processing_class is None:
        raise ValueError("The model came without an image processor. Give it one with `set_processing_class`.")
    inputs = dict(model.processing_class([Image.new("RGB", (64, 64))] * 2, return_tensors="pt"))
    if "spatial_shapes" in inputs:
        raise ValueError("A tower that takes pictures of any shape, as SigLIP 2's NaFlex does, cannot be exported.")
    return inputs

"""Exporting a classifier to ONNX."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.bottleneck import rule_from_values
from ..pretrained import ConceptClassifier
from ..pretrained.backbones import evaluating


class _Graph(nn.Module):
    def __init__(self, model: ConceptClassifier, names: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.names, self.outputs = model, names, outputs

    def forward(self, inputs: list[Tensor], intervene: Tensor) -> tuple[Tensor, ...]:
        # A graph cannot raise, so a removed concept stays at 0 whatever is asked.
        rule = rule_from_values(intervene * self.model.bottleneck.kept)
        out = self.model(**dict(zip(self.names, inputs, strict=True)), intervene=rule)
        return tuple(out[name] for name in self.outputs)


def write_onnx(
    model: ConceptClassifier, example: Mapping[str, Tensor], free_axes: Sequence[str], path: str | os.PathLike
) -> None:
    """`example` has two rows of each input, whose first axes, named in `free_axes`, may have any size."""
    if model.dtype != torch.float32 or getattr(model, "is_quantized", False):
        raise ValueError("Export a model that was loaded with `dtype=torch.float32`, and without quantization.")
    if find_spec("onnxscript") is None:
        raise ImportError("Exporting needs onnx and onnxscript: pip install 'cb-transformers[onnx]'")

    inputs = {name: tensor.to(model.device) for name, tensor in example.items()}
    shape = dict(enumerate(map(torch.export.Dim, free_axes)))
    intervene = torch.full((2, model.config.num_concepts), torch.nan, device=model.device)
    outputs = ["logits", "concepts", *["named", "evidence_tokens"] * getattr(model.config, "reads_tokens", False)]
    outputs += ["named", "evidence_patches"] * getattr(model.config, "confirms_concepts", False)
    with evaluating(model):
        program: Any = torch.onnx.export(
            _Graph(model, list(inputs), outputs).eval(),
            (list(inputs.values()), intervene),
            input_names=[*inputs, "intervene"],
            output_names=outputs,
            dynamic_shapes=([shape] * len(inputs), {0: shape[0]}),
            verbose=False,
        )
    facts: dict[str, Any] = {"concept_names": model.config.concept_names, "labels": model.config.class_names}
    if getattr(model.config, "named_only", False):
        facts["named_only"] = True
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

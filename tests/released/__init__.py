"""What releases have promised: checkpoints with their outputs, and the public names with their parameters.

`python -m tests.released` adds a folder for the present version. Once that is released, its folder never changes.
`0.1.0-variants` holds more of what that version saved: other settings, a folder with its code, and scored rows.
"""

import inspect
import json
from pathlib import Path

import torch
from PIL import Image
from typer.main import get_command

import cb_transformers as cbt
from cb_transformers.cli import app

FOLDER = Path(__file__).parent
METHODS = ("from_backbone", "from_pretrained", "save_pretrained", "push_to_hub", "forward", "generate", "save_model")
METHODS += (
    "remove_concepts",
    "restore_concepts",
    "add_concepts",
    "encode_intervention",
    "load",
    "save",
    "score",
    "train",
)


@torch.no_grad()
def outputs(model):
    if model.main_input_name == "pixel_values":
        batch = model.processing_class([Image.new("RGB", (20, 16), c) for c in ("red", "teal")], return_tensors="pt")
    else:
        batch = model.processing_class(["the ball and rain", "soup"], padding=True, return_tensors="pt")
    first, _, last = model.config.concept_names[:3]
    found = {"concept_names": model.config.concept_names, "removed": model.removed_concepts}
    for name, intervene in (("plain", None), ("steered", [{first: "on"}, {first: "off", last: 0.5}])):
        logits = model(**batch, intervene=intervene).logits
        found[name] = (logits[:, -1] if logits.ndim == 3 else logits).double().round(decimals=5).flatten().tolist()
    return found


def parameters(function):
    """A line each: `*` for one that must be named, and `=` for one that may be left out."""
    return " ".join(
        "*" * (each.kind is each.KEYWORD_ONLY) + name + "=" * (each.default is not each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


def interface():
    found = {}
    for name in cbt.__all__:
        public = getattr(cbt, name)
        found[name] = "" if name.endswith("Error") else parameters(public)
        if name.endswith(("Config", "Arguments")):  # their other fields are transformers' to keep
            own = (
                field
                for cls in public.__mro__
                if cls.__module__.startswith("cb_")
                for field in inspect.get_annotations(cls)
            )
            found[name] = " ".join(f"*{field}=" for field in sorted(set(own)))
        for method in METHODS:
            if getattr(getattr(public, method, None), "__module__", "").startswith("cb_transformers"):
                found[f"{name}.{method}"] = parameters(getattr(public, method))
    for name, command in get_command(app).commands.items():
        found[f"cb-transformers {name}"] = " ".join(
            "*" * each.opts[0].startswith("-") + each.opts[0] + "=" * (not each.required) for each in command.params
        )
    return found


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

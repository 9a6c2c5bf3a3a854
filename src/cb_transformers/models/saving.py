"""Saving so that a folder holds the old model or the new one, whenever the process dies or the disk fills.

The new files are written whole into a subfolder. One rename, of the config, then decides: before it the old model is
untouched, and after it `finish_save` completes the new one, in this process or in the next that opens the folder.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from .model_card import over_card

# The stock Trainer does not push a name that starts with an underscore.
STAGE = "_cb_saving"
PLAN = "_plan.json"
CARD = "README.md"
CONFIGS = ("config.json", "adapter_config.json")
# What an earlier model may have left that a loader would take for part of the new one.
WEIGHT_FILES = (
    *CONFIGS,
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
    "adapter_model.safetensors",
)
PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)


@contextmanager
def staged_save(folder: str | os.PathLike) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, its files become the model in `folder`."""
    folder = Path(folder)
    if folder.is_file():
        raise NotADirectoryError(f"Cannot save the model in {str(folder)!r}: it is a file.")
    finish_save(folder)
    shutil.rmtree(stage := folder / STAGE, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        if (folder / CARD).exists():
            # Bytes that are not UTF-8, and the ends of lines, stay as they are.
            old, new = ((each / CARD).read_bytes().decode(errors="surrogateescape") for each in (folder, stage))
            (stage / CARD).write_bytes(over_card(old, new, folder).encode(errors="surrogateescape"))
        config = next(name for name in CONFIGS if (stage / name).exists())
        held_a_model = any((folder / name).exists() for name in CONFIGS)
        stale = stale_files(os.listdir(folder), os.listdir(stage)) if held_a_model else []
        (stage / PLAN).write_text(json.dumps({"config": config, "stale": stale}), encoding="utf-8")
        for path in filter(Path.is_file, stage.rglob("*")):
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
    except BaseException as error:
        shutil.rmtree(stage, ignore_errors=True)
        if isinstance(error, OSError) or "os error" in str(error):  # as the libraries written in Rust report it
            raise OSError(f"Cannot save the model in {str(folder)!r}, which is as it was: {error}") from error
        raise
    os.replace(stage / config, folder / config)
    finish_save(folder)


def file_names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def stale_files(old: list[str], new: list[str]) -> list[str]:
    patterns = WEIGHT_FILES + PROCESSOR_FILES * any(name in PROCESSOR_FILES for name in new)
    return [name for name in _matching(old, patterns) if name not in new]


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def finish_save(folder: str | os.PathLike) -> bool:
    """Complete a save that was interrupted after its deciding rename, and return whether there was one."""
    folder = Path(folder)
    stage = folder / STAGE
    try:
        plan = json.loads((stage / PLAN).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    if (stage / plan["config"]).exists():
        return False
    # The plan may have come with a download, so it is trusted with no more than a model's own files.
    for name in _matching(os.listdir(folder), WEIGHT_FILES + PROCESSOR_FILES):
        if name in plan["stale"]:
            (folder / name).unlink(missing_ok=True)
    with suppress(FileNotFoundError):  # another process has finished first
        for path in sorted(stage.rglob("*")):
            if path.is_file() and path.name != PLAN:
                (target := folder / path.relative_to(stage)).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    os.replace(path, target)
    shutil.rmtree(stage, ignore_errors=True)
    return True

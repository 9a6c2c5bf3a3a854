"""Generates the manual's two references: of the public names, and of the commands."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from typer.main import get_command

import cb_transformers as cbt
from cb_transformers.cli import app

# A public name is in the first section that matches the end of its full path.
SECTIONS = {
    "Training": r"workflow\.\w+|trainer\.\w+|tasks\.(arguments|options)\.\w+",
    "Using a model": r"api\.\w+",
    "Models": r"pretrained\.\w+",
    "Configs": r"Config",
    "Concepts": r"\.Concept(Set)?|labeling\..+",
    "Data": r"data\..+",
    "Metrics": r"metrics\.\w+",
    "Results": r"reports\..+|Error",
    "Extending": r".+",
}
# Users meet these as results and base classes, though `cbt` does not export them.
UNEXPORTED = (
    "modeling.configuration_concepts.ConceptConfig",
    "modeling.configuration_concepts.ClassifierConfig",
    "modeling.configuration_concepts.CBLLMConfig",
    "reports.decisions.Explanation",
    "reports.decisions.Evidence",
    "reports.tokens.TokenExplanation",
    "reports.tokens.Token",
    "reports.streaming.Step",
    "reports.overview.Overview",
    "reports.audit.Audit",
    "reports.audit.Figure",
    "tasks.base.Setup",
    "tasks.base.Recipe",
    "tasks.base.Task",
)
MODEL_METHODS = (
    *("from_backbone", "from_pretrained", "forward", "generate", "encode_intervention"),
    *("add_concepts", "remove_concepts", "restore_concepts", "save_pretrained", "push_to_hub"),
)
# Their fields are described in metadata, which mkdocstrings does not read.
OPTIONS = ("TableFormat", "ConceptOptions", "TrainOptions", "CBTrainingArguments")


def on_page_markdown(markdown: str, **_: Any) -> str:
    generators = {"api": api, "commands": commands}
    return re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda match: "\n\n".join(generators[match[1]]()), markdown)


def api() -> Iterator[str]:
    paths = [f"{getattr(cbt, name).__module__}.{name}" for name in cbt.__all__]
    by_section = defaultdict(list)
    for path in [*paths, *(f"cb_transformers.{each}" for each in UNEXPORTED)]:
        by_section[next(title for title, end in SECTIONS.items() if re.search(f"({end})$", path))].append(path)
    for title in SECTIONS:
        yield f"## {title}"
        for path in sorted(by_section[title], key=lambda path: not path.rpartition(".")[2].islower()):
            yield from api_entry(path, title)


def api_entry(path: str, section: str) -> Iterator[str]:
    name, options = path.rpartition(".")[2], dict[str, Any]()
    if section == "Models":
        methods = [each for each in MODEL_METHODS if hasattr(getattr(cbt, name), each)]
        options = {"members": methods, "inherited_members": True, "merge_init_into_class": False}
    elif section == "Configs" or name in OPTIONS:
        options = {"members": False, "merge_init_into_class": False}
    yield f"::: {path}\n    options: {json.dumps(options)}"
    if name in OPTIONS:
        own = [each for each in fields(getattr(cbt, name)) if each.name in getattr(cbt, name).__annotations__]
        if parents := [base.__name__ for base in getattr(cbt, name).__bases__ if base is not object]:
            yield f"It has the fields of `{parents[0]}`, and these:"
        yield table("field", ((each.name, each.default, each.metadata["help"]) for each in own))


def commands() -> Iterator[str]:
    for name, command in get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        flags = [each for each in command.params if each not in arguments]
        usage = [each.name.upper() if each.required else f"[{each.name.upper()}]" for each in arguments]
        usage += [f"{each.opts[0]} {each.name.upper()}" for each in flags if each.required]
        yield f"## {name}"
        yield command.help
        yield f"```text\ncb-transformers {' '.join([name, *usage])} [FLAGS]\n```"
        if arguments:
            yield table("argument", ((each.name.upper(), each.default, each.help) for each in arguments))
        by_group = defaultdict(list)
        for each in flags:
            by_group[each.rich_help_panel or "Options"].append(each)
        for group, members in by_group.items():
            yield table(f"flag ({group.lower()})", ((flag_usage(each), each.default, each.help) for each in members))


def flag_usage(flag: Any) -> str:
    choices = " or ".join(flag.type_descriptor.choices or ())
    return " ".join(filter(None, [" or ".join([*flag.opts, *flag.secondary_opts]), choices or flag.metavar]))


def table(kind: str, rows: Iterable[tuple[str, Any, str | None]]) -> str:
    lines = [f"| {kind} | default | meaning |", "| --- | --- | --- |"]
    for name, default, meaning in rows:
        shown = "" if default is None or default is False or default == "" else f"`{default}`"
        lines.append(f"| `{name}` | {shown} | {meaning or ''} |")
    return "\n".join(lines)

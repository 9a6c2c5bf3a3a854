"""The README that is written beside a saved model."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from transformers.utils import logging

from .configuration_concepts import is_hub_name
from .printable import in_markdown

logger = logging.get_logger(f"transformers.{__name__}")

SIGNATURE = "\n<!-- cb-transformers writes this card again at each save, unless it has been edited: {} -->\n"
MOST_CONCEPTS = 1000
# What a card says of the weights beside it: how the concepts were trained, and the figures.
CLAIMS = (
    r"^(They were labelled by: |They have not been trained by |\*\*It was (not last )?trained with).*\n",
    r"^None were measured on these weights.*\n"
    r"|(^From .*\n\n\| figure \| value .*\n(\|.*\n)+(\n(?=From .*\n\n\| figure))?)+",
)
BEST_CLASS = "model.config.id2label[out.logits.argmax().item()]"
CLASSES_THAT_APPLY = (
    "[name for name, p, threshold in zip(model.config.class_names, out.logits[0].sigmoid(), "
    "model.bottleneck.thresholds) if p > threshold]"
)

CLASSIFIER_LIMITS = (
    "The logits are exactly a weighted sum of the concepts, but a concept need not mean what its name says. Accuracy "
    "does not show that it does; an audit against labels of your own can.",
    "Other concepts may stand in for one that is removed or turned off.",
)
# By Auto class: the task, what the model does, the snippet after loading, and the limits.
TASKS = {
    "AutoModelForSequenceClassification": (
        "text-classification",
        "It classifies a text through named concepts and nothing else, after CB-LLM (Sun et al., ICLR 2025).",
        """inputs = model.processing_class([{example}], truncation=True, return_tensors="pt")
out = model(**inputs, intervene={{{concept}: "on"}})  # leave out `intervene` for the model's own answer
print({answer}, out.concepts)""",
        CLASSIFIER_LIMITS,
    ),
    "AutoModelForImageClassification": (
        "image-classification",
        "It classifies a picture through a few named concepts and nothing else, after VIRAL.",
        """picture = Image.new("RGB", (224, 224), "white")  # or Image.open(path).convert("RGB")
out = model(**model.processing_class([picture], return_tensors="pt"), intervene={{{concept}: "on"}})
print({answer}, out.concepts)""",
        (
            *CLASSIFIER_LIMITS,
            "The gate can spell out a class in its choice of concepts, whether they are true or not.",
        ),
    ),
    "AutoModelForCausalLM": (
        "text-generation",
        "It writes text that named concepts steer, after CB-LLM (Sun et al., ICLR 2025).",
        """tokenizer = model.processing_class
inputs = {prompt}
tokens = model.generate(**inputs, intervene={concept}, do_sample=True, max_new_tokens=20)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))""",
        (
            "Steering makes a concept likely or unlikely. It guarantees neither, so it is no safety filter.",
            "The rest of the model still carries some of each concept, and strong steering costs fluency.",
        ),
    ),
}


def model_card(model: Any, name: str | None, examples: Sequence[str] = (), tags: Sequence[str] = ()) -> str:
    """`name` is the Hub repository's, if the model is bound for one."""
    task, summary, _, limits = TASKS[model.task_auto_class]
    backbone = model.config.backbone_name
    listed = ", ".join(map(ascii, dict.fromkeys(["concept-bottleneck", "cb-transformers", *tags])))
    lines = ["---", "library_name: transformers", f"pipeline_tag: {task}", f"tags: [{listed}]"]
    if is_hub_name(backbone) and "/" in backbone:
        lines.append(f"base_model: {backbone}")
        summary += f" Its backbone is `{backbone}`."
    lines += ["---", "", "# A concept bottleneck model", "", summary, ""]
    if hasattr(model.config, "class_names"):
        lines += [f"Its classes: {', '.join(map(in_markdown, model.config.class_names))}.", ""]
    if getattr(model.config, "max_seq_length", None):
        limits = (*limits, f"It was trained on up to {model.config.max_seq_length:,} tokens at a time.")
    sections = {
        "Use": ["```python", *_snippet(model, name, examples), "```"],
        "Examples": [f"- “{in_markdown(example)}”" for example in examples],
        "Concepts": _concepts(model),
        "Measured figures": _figures(model),
        "Limits": [f"- {limit}" for limit in limits],
    }
    for title, content in sections.items():
        lines += [f"## {title}", "", *content, ""] if (content := list(content)) else []
    return _signed("\n".join(lines))


def is_ours(card: str) -> bool:
    """Whether `model_card` wrote it, edited since or not."""
    return SIGNATURE[:22] in card


def is_unedited(card: str) -> bool:
    """Whether `card` is as `model_card` wrote it, and so holds nothing of a user's that could be lost."""
    return card == _signed(card.rpartition(SIGNATURE[:22])[0])


def over_card(old: str, new: str, place: object) -> str:
    """What a save leaves where `old` was. A user's card stays, but for what we wrote in it about other weights."""
    if not old.strip() or is_unedited(old) or old == new:
        return new
    logger.warning(f"The card in {place} is your own, so it was not written over.")
    for pattern in CLAIMS:
        if (was := re.search(pattern, old, re.MULTILINE)) and (now := re.search(pattern, new, re.MULTILINE)):
            old = old.replace(was[0], now[0])
    return old


def _signed(text: str) -> str:
    return text + SIGNATURE.format(hashlib.sha256(text.encode()).hexdigest()[:12])


def _snippet(model: Any, name: str | None, examples: Sequence[str]) -> Iterator[str]:
    task, _, use, _ = TASKS[model.task_auto_class]
    concept = next(each for each in model.config.concept_names if each not in model.removed_concepts)
    example = ascii(examples[0] if examples else "Put your text here.")
    prompt = f'tokenizer({example}, return_tensors="pt")'
    if getattr(model.config, "trained_on_chats", False):
        messages = f'[{{"role": "user", "content": {example}}}]'
        prompt = f'tokenizer.apply_chat_template({messages}, add_generation_prompt=True, return_tensors="pt")'
    if task == "image-classification":
        yield "from PIL import Image"
    yield "from transformers import AutoModel\n"
    yield "# After `import cb_transformers`, `trust_remote_code` is not needed."
    source, remark = (name, "") if name else (".", "  # this folder")
    yield f"model = AutoModel.from_pretrained({source!a}, trust_remote_code=True){remark}"
    if model.processing_class is None:
        yield "print(model.config.concept_names)  # it was saved without a tokenizer or an image processor"
    else:
        answer = CLASSES_THAT_APPLY if getattr(model.config, "multi_label", False) else BEST_CLASS
        yield use.format(example=example, concept=ascii(concept), prompt=prompt, answer=answer)


def _concepts(model: Any) -> Iterator[str]:
    config, removed = model.config, set(model.removed_concepts)
    if not config.concepts_supervised:
        yield "**It was not last trained with its concept loss, so these names may mean nothing.**"
    elif config.label_sources:
        yield f"They were labelled by: {'; '.join(map(in_markdown, config.label_sources))}."
    else:
        yield "They have not been trained by `CBTrainer`, so their names may mean nothing."
    yield from ("", "| concept | description | listed under |", "| --- | --- | --- |")
    for concept in config.concepts[:MOST_CONCEPTS]:
        cells = (
            f"{concept.name} (removed)" if concept.name in removed else concept.name,
            concept.description,
            ", ".join(concept.classes),
        )
        yield f"| {' | '.join(in_markdown(cell or '') for cell in cells)} |"
    if config.num_concepts > MOST_CONCEPTS:
        yield f"\nAll {config.num_concepts:,} are in `config.json`."


def _figures(model: Any) -> Iterator[str]:
    if (measured := model.current_figures()) is None:
        yield "None were measured on these weights. After `cb_transformers.audit`, the next save lists some."
        return
    by_source = defaultdict(list)
    for name, figure in measured["figures"].items():
        interval = " to ".join(f"{end:.4g}" for end in figure.get("interval", ()))
        meaning = "**Warning.** " * figure.get("flagged", False) + in_markdown(figure.get("sentence", ""))
        row = f"| {in_markdown(name.replace('_', ' '))} | {figure['value']:.4g} | {interval} | {meaning} |"
        by_source[figure.get("source", measured["source"])].append(row)
    header = "| figure | value | 95% interval | meaning |\n| --- | --- | --- | --- |"
    yield "\n\n".join(
        "\n".join([f"From {in_markdown(source)}.", "", header, *rows]) for source, rows in by_source.items()
    )

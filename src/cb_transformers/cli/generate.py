"""`cb-transformers generate`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer
from transformers import set_seed

import cb_transformers as cbt

from ..models import CBLLMCausalLMConfig
from . import options as o
from .interventions import parse_interventions
from .models import load_config, load_model
from .output import plain_errors, printable


@plain_errors()
def generate(
    model: Annotated[str, typer.Argument(help="A trained language model's folder or Hub name.")],
    prompt: Annotated[str, typer.Argument(help="The text to continue, or for a chat model the user's message.")] = "",
    intervene: Annotated[
        list[str] | None,
        o.option(None, "Turn a concept on, or set it to on, off or a number. Repeatable.", metavar="NAME[=VALUE]"),
    ] = None,
    system: Annotated[str | None, o.option(None, "A system message, for a model with a chat template.")] = None,
    max_new_tokens: Annotated[int, o.option(None, "The most tokens to write.", min=1)] = 64,
    temperature: Annotated[float, o.option(None, "0 always takes the likeliest token.", min=0)] = 1.0,
    as_json: Annotated[bool, o.option(None, "Write a JSON line per piece, with its concepts.", "--json")] = False,
    seed: Annotated[int | None, o.option(None, "Repeat a sample.", min=0, max=2**32 - 1)] = None,
    device: o.Device = None,
) -> None:
    """Write a text, steered by concepts, and show it as it comes."""
    config = load_config(model, CBLLMCausalLMConfig, "language model")
    settings = parse_interventions(intervene or [], config.concept_names, bare_name_is_on=True)
    writer = load_model(model, device)
    if seed is not None:
        set_seed(seed)
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    steps = cbt.stream(
        writer, messages if system else prompt, intervene=settings or None, max_new_tokens=max_new_tokens, **sampling
    )
    for step in steps:
        if as_json:
            print(json.dumps(asdict(step)), flush=True)
        else:
            print(printable(step.text, keep="\n\t"), end="", flush=True)
    if not as_json:
        print()

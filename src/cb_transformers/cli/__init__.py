"""The command line. It parses and prints: results to standard output, and progress to standard error."""

import json
import signal
import sys
import tempfile
import time
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from transformers import set_seed

import cb_transformers as cbt

from ..files import refuse_existing, write_whole
from ..text import printable
from ..workflow import require_free_folder
from .demo import run_demo
from .flags import DATA_HELP, Data, Device, Html, ModelName, command, flag, known_spelling, parse_interventions
from .output import also_as_html, check_html, note, with_flags, write_csv, write_json

app = typer.Typer(
    help="Concept bottleneck models as ordinary Hugging Face models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
@command(cbt.ConceptOptions)
def concepts(
    data: Data,
    out: Annotated[Path, flag("The file to write: .yaml, .json, or else a concept per line.")],
    overwrite: Annotated[bool, flag("Replace that file if it exists.", "--overwrite")] = False,
    **options: Any,
) -> None:
    """Propose concepts for labeled texts or images, as a file that you can edit."""
    if out.is_dir() or (out.exists() and not overwrite):
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite to replace a file.")
    refuse_existing(None if overwrite else options["rationales"], "rationales")
    out.parent.mkdir(parents=True, exist_ok=True)
    proposed = cbt.draft_concepts(data, **options)
    if out.suffix.lower() in (".json", ".yaml", ".yml"):
        proposed.save(out)
    else:
        write_whole(out, "".join(f"{name}\n" for name in proposed.names).encode(options["encoding"]))
    for label in proposed.classes:
        print(printable(label))
        print("".join(f"  {printable(concept.name)}\n" for concept in proposed if label in concept.classes), end="")
    note(f"Wrote {len(proposed)} concepts to {out}. Edit them, then pass the file to `train --concepts`.")


@app.command()
@command(cbt.TrainOptions)
def train(
    data: Annotated[str | None, typer.Argument(help=DATA_HELP)] = None,
    *,
    out: Annotated[Path, flag("The new or empty folder in which to save the model.")],
    **options: Any,
) -> None:
    """Train a classifier or a steerable language model, and print its scores.

    With --task generate and no DATA, a chat model learns --concepts from their descriptions.
    """
    cbt.train(data, out, on_summary=lambda summary: print(with_flags(summary, options)), **options)


@app.command()
@command(cbt.TableFormat, "label_column", "label_separator")
def predict(
    model: ModelName,
    data: Annotated[str | None, typer.Argument(help=DATA_HELP)] = None,
    text: Annotated[str | None, flag("One text, in place of DATA.")] = None,
    intervene: Annotated[
        list[str] | None, flag("Set a concept to a number, on or off. Repeatable.", metavar="NAME=VALUE")
    ] = None,
    as_json: Annotated[bool, flag("Write a JSON line per row, in place of CSV.", "--json")] = False,
    html: Html = None,
    top: Annotated[int, flag("The most concepts to list for a row.", min=0)] = 5,
    words: Annotated[
        bool | None, flag("Find the words that raised each concept, which is slow. By default for --text.")
    ] = None,
    named_only: Annotated[
        bool | None, flag("Give no label where the concepts did not decide. By default as in training.")
    ] = None,
    id_column: Annotated[str | None, flag("A column to copy into the results, as `id`.", panel="Data")] = None,
    device: Device = None,
    **table: Any,
) -> None:
    """Classify texts or images, and say which concepts decided. Results keep the order and number of the rows."""
    if (data is None) == (text is None):
        raise ValueError("Give either DATA or --text.")
    if text is not None and not text.strip():
        raise ValueError("--text is empty.")
    if text is not None and (id_column or table.get("text_column")):
        raise ValueError("--text has no columns to name.")
    check_html(html)
    classifier, is_single = cbt.load_model(model, device), text is not None
    predictions: Any = cbt.predict(
        classifier,
        data or [str(text)],
        intervene=parse_interventions(intervene or [], classifier.config.concept_names),
        top=top,
        words=is_single if words is None else words,
        flip=as_json or is_single or html is not None,
        named_only=named_only,
        id_column=id_column,
        **table,
    )
    if html is not None:
        predictions = also_as_html(predictions, html)
    if is_single and not as_json:
        [(_, explanation)] = predictions
        print(explanation)
    else:
        (write_json if as_json else write_csv)(predictions)


@app.command()
@command()
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or for a chat model the user's message.")] = "",
    intervene: Annotated[
        list[str] | None,
        flag("Turn a concept on, or set it to on, off or a number. Repeatable.", metavar="NAME[=VALUE]"),
    ] = None,
    system: Annotated[str | None, flag("A system message, for a model with a chat template.")] = None,
    max_new_tokens: Annotated[int, flag("The most tokens to write.", min=1)] = 64,
    temperature: Annotated[float, flag("0 always takes the likeliest token.", min=0)] = 1.0,
    as_json: Annotated[bool, flag("Write a JSON line per piece, with its concepts.", "--json")] = False,
    seed: Annotated[int | None, flag("Repeat a sample.", min=0, max=2**32 - 1)] = None,
    device: Device = None,
) -> None:
    """Write a text, steered by concepts, and show it as it comes."""
    writer = cbt.load_model(model, device)
    settings = parse_interventions(intervene or [], writer.config.concept_names, bare_name_is_on=True)
    if seed is not None:
        set_seed(seed)
    given: Any = [{"role": "system", "content": system}, {"role": "user", "content": prompt}] if system else prompt
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    for step in cbt.stream(writer, given, intervene=settings or None, max_new_tokens=max_new_tokens, **sampling):
        print(json.dumps(asdict(step)) + "\n" if as_json else printable(step.text, keep="\n\t"), end="", flush=True)
    if not as_json:
        print()


@app.command()
@command(cbt.TableFormat)
def edit(
    model: ModelName,
    out: Annotated[Path, flag("The new or empty folder in which to save the edited model.")],
    remove: Annotated[list[str] | None, flag("A concept to hold at 0. Repeatable.", metavar="NAME")] = None,
    restore: Annotated[list[str] | None, flag("A concept to bring back. Repeatable.", metavar="NAME")] = None,
    refit: Annotated[str | None, flag("Then fit the head again on these rows.", metavar="DATA")] = None,
    overwrite: Annotated[bool, flag("Replace a model in --out. Other files there stay.", "--overwrite")] = False,
    device: Device = None,
    **table: Any,
) -> None:
    """Remove concepts from a model or restore them, and print those that are then removed."""
    if not (remove or restore or refit):
        raise ValueError("There is nothing to do. Pass --remove, --restore or --refit.")
    require_free_folder(out, overwrite)
    names = (edited := cbt.load_model(model, device)).config.concept_names
    removing, restoring = ([known_spelling(name, names) for name in each or ()] for each in (remove, restore))
    if both := set(removing) & set(restoring):
        raise ValueError(f"The concept {min(both)!r} cannot be both removed and restored.")
    edited.restore_concepts(restoring)
    edited.remove_concepts(removing)
    if refit is not None:
        cbt.fit_head(edited, cbt.load_rows(edited, refit, **table))
    edited.save_pretrained(out)
    for name in edited.removed_concepts:
        print(printable(name))
    note(f"Saved the model in {out}, with {len(edited.removed_concepts)} of {len(names)} concepts removed.")


@app.command()
@command(cbt.TableFormat)
def audit(
    model: ModelName,
    data: Annotated[str, typer.Argument(help="Labeled rows that the model did not train on.")],
    train: Annotated[str | None, flag("Training rows, on which to fit the controls.", metavar="DATA")] = None,
    as_json: Annotated[bool, flag("Write one JSON object, in place of text.", "--json")] = False,
    html: Html = None,
    update_card: Annotated[bool, flag("Save the figures in the model's card.", "--update-card")] = False,
    scorer: Annotated[str, flag("The model that judges where DATA has no concept labels, or 'none'.")] = "auto",
    budget: Annotated[int, flag("The text-concept pairs that it scores.", min=1)] = 2000,
    attribute_labels: Annotated[Path | None, flag("A table of the images' attributes, to judge by.")] = None,
    samples: Annotated[int, flag("A language model's texts per concept and setting.", min=0)] = 32,
    backbone: Annotated[str | None, flag("A language model's backbone, if it has moved.")] = None,
    max_rows: Annotated[int, flag("The most rows to read, and twice as many of --train.", min=2)] = 2000,
    seed: Annotated[int, flag("The seed of every random choice.", min=0, max=2**32 - 1)] = 0,
    device: Device = None,
    **table: Any,
) -> None:
    """Measure how far a model's explanations deserve trust."""
    check_html(html)
    if update_card and not Path(model).is_dir():
        raise ValueError(f"--update-card needs a model's folder, and {model} is none.")
    audited = cbt.load_model(model, device)
    of_training: dict[str, Any] = table | {"split": None}
    report = cbt.audit(
        audited,
        cbt.load_rows(audited, data, held_out=True, attribute_labels=attribute_labels, **table),
        train_data=None if train is None else cbt.load_rows(audited, train, **of_training),
        scorer=None if scorer.lower() == "none" else scorer,
        budget=budget,
        samples=samples,
        backbone=backbone,
        max_rows=max_rows,
        seed=seed,
    )
    print(json.dumps(report.to_dict()) if as_json else report)
    if html is not None:
        report.save_html(html)
        note(f"Wrote the report to {html}.")
    if update_card:
        audited.save_pretrained(model)


@app.command()
@command()
def export(model: ModelName, out: Annotated[Path, flag("The new ONNX file.")]) -> None:
    """Write a classifier as an ONNX graph, with its concepts as an output and the intervention as an input."""
    refuse_existing(out, "out")
    classifier = cbt.load_model(model, "cpu").float()
    out.parent.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        cbt.export_onnx(classifier, out)
    note(f"Wrote {out}. It takes what the tokenizer or the image processor in {model} gives.")


@app.command()
@command(cbt.TableFormat)
def review(
    model: ModelName,
    data: Annotated[str, typer.Argument(help="The model's training rows, or others like them.")],
    out: Annotated[Path, flag("The new CSV file.")],
    count: Annotated[int, flag("How many questions to list.", min=1)] = 100,
    corrections: Annotated[str | None, flag("Earlier answers, to keep in the file and not ask for again.")] = None,
    html: Annotated[Path | None, flag("For images, also write a page that shows them.")] = None,
    device: Device = None,
    **table: Any,
) -> None:
    """List the readings whose answers would teach most, as a corrections table to fill in."""
    check_html(html)
    cbt.review(cbt.load_model(model, device), data, out, count=count, corrections=corrections, html=html, **table)
    note(f"Wrote {out}. In its column 'value', answer yes or no: is the concept there?")
    note("Then pass the file to `train --corrections`.")


@app.command("app")
@command(cbt.TableFormat)
def launch_app(
    model: ModelName,
    data: Annotated[str | None, typer.Argument(help="A classifier's training data, to correct it with.")] = None,
    corrections: Annotated[Path | None, flag("The CSV file of your marks: MODEL-corrections.csv.")] = None,
    eval: Annotated[str | None, flag("Validation rows for retraining, as in `train`.", panel="Data")] = None,
    scorer: Annotated[str | None, flag("What labels a new concept, as in `train`.")] = None,
    host: Annotated[str, flag("The address to listen on. Any but loopback needs a login.")] = "127.0.0.1",
    port: Annotated[int | None, flag("By default 7860, or the next free one.", min=1, max=65535)] = None,
    share: Annotated[bool, flag("Also open a link with a login, through Gradio.", "--share")] = False,
    device: Device = None,
    **table: Any,
) -> None:
    """Try a model in the browser. With DATA, also see each class's reasons, correct them, and retrain.

    A login's password is printed, or taken from CB_TRANSFORMERS_APP_PASSWORD.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", *["gradio"] * share))):
        raise ImportError("The app needs more packages: pip install 'cb-transformers[app]'")
    from ..app import Workbench, build_app, launch

    options: dict[str, Any] = {"corrections": corrections, "eval": eval, "scorer": scorer} | table
    if data is None and (given := [name for name, value in options.items() if value not in (None, "utf-8")]):
        raise ValueError(f"`{given[0]}` does not apply without DATA.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` ends a retraining too
    opened = cbt.load_model(model, device)
    with (
        suppress(KeyboardInterrupt),
        nullcontext() if data is None else Workbench(opened, data, device=device, **options) as workbench,
        launch(build_app(opened, workbench), host, port, share) as address,
    ):
        if workbench:
            note(f"Your marks are kept in {workbench.marks.file}.")
        print(f"The app is at {address}", flush=True)
        while True:
            time.sleep(3600)


@app.command()
@command()
def serve(
    model: ModelName,
    host: Annotated[str, flag("The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, flag("With 0, any free one.", min=0, max=65535)] = 8000,
    max_prompt_tokens: Annotated[int, flag("A language model's longest prompt.")] = 4096,
    max_new_tokens: Annotated[int, flag("Its longest output.")] = 1024,
    max_queue: Annotated[int, flag("The most texts or pictures that run or wait.")] = 256,
    cache_tokens: Annotated[int | None, flag("The size of its cache: 16,384 on a CPU, else what fits.")] = None,
    device: Device = None,
) -> None:
    """Serve a language model to OpenAI's clients, steered for each request, or a classifier at /predict.

    The key is taken from CB_TRANSFORMERS_SERVER_KEY.
    """
    if not all(map(find_spec, ("prometheus_client", "starlette", "uvicorn"))):
        raise ImportError("The server needs more packages: pip install 'cb-transformers[serve]'")
    from ..serve import Limits, serve

    serve(model, host, port, device, Limits(max_prompt_tokens, max_new_tokens, max_queue, cache_tokens))


@app.command()
def demo(
    out: Annotated[Path | None, flag("Keep the two models in this new or empty folder.", file_okay=False)] = None,
) -> None:
    """Train a classifier and a language model on a small data set, then explain and steer them."""
    if out is not None and out.exists() and any(out.iterdir()):
        raise typer.BadParameter(f"{out} is not empty.", param_hint="--out")
    with tempfile.TemporaryDirectory() as scratch:
        run_demo(out or Path(scratch))

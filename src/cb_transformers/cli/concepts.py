"""`cb-transformers concepts`."""

from pathlib import Path
from typing import Annotated

from ..concepts.concept_set import STRUCTURED_SUFFIXES
from ..concepts.proposing import propose_concepts
from ..data.labelled import labelled_data
from ..data.readers import TableFormat, read_table
from . import options as o
from .models import choose_device, choose_scorer, choose_writer
from .output import note, plain_errors, printable


@plain_errors()
def concepts(
    data: o.Data,
    out: Annotated[Path, o.option(None, "The file to write: .yaml, .json, or else a concept per line.")],
    overwrite: Annotated[bool, o.option(None, "Replace that file if it exists.", "--overwrite")] = False,
    text_column: o.TextColumn = None,
    label_column: o.LabelColumn = None,
    label_separator: o.LabelSeparator = None,
    encoding: o.Encoding = "utf-8",
    sheet: o.Sheet = None,
    subset: o.Subset = None,
    split: o.Split = None,
    writer: o.Writer = None,
    scorer: o.Scorer = None,
    endpoint: o.Endpoint = None,
    api_key: o.ApiKey = None,
    concepts_per_class: o.PerClass = None,
    seed: o.Seed = 0,
    device: o.Device = None,
) -> None:
    """Propose concepts for a table of texts and labels, as a file that you can edit."""
    if out.is_dir() or (out.exists() and not overwrite):
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite to replace a file.")
    form = TableFormat(text_column or (), label_column, label_separator, encoding, sheet, subset)
    rows = labelled_data(read_table(data, form, [split or "train"]), form)
    where = choose_device(device)
    chat = choose_writer(writer, endpoint, api_key, where)
    out.parent.mkdir(parents=True, exist_ok=True)

    proposed = propose_concepts(
        rows, writer=chat, scorer=choose_scorer(scorer, chat, where), concepts_per_class=concepts_per_class, seed=seed
    )
    if out.suffix.lower() in STRUCTURED_SUFFIXES:
        proposed.save(out)
    else:
        out.write_bytes("".join(f"{name}\n" for name in proposed.names).encode(encoding))
    for label in proposed.classes:
        print(printable(label))
        print("".join(f"  {printable(concept.name)}\n" for concept in proposed if label in concept.classes), end="")
    note(f"Wrote {len(proposed)} concepts to {out}. Edit them, then pass the file to `train --concepts`.")

"""`cb-transformers concepts`."""

from pathlib import Path
from typing import Annotated

from ..concepts.concept_set import STRUCTURED_SUFFIXES
from ..concepts.proposing import propose_concepts
from ..data.table import TableFormat
from ..files import write_whole
from . import options as o
from .inputs import read_training_rows, refuse_flags
from .models import choose_device, choose_scorer, choose_writer
from .output import note, plain_errors, printable, refuse_existing
from .pictures import PictureFlags, choose_encoder, picture_concepts
from .texts import TextFlags


@plain_errors()
@o.table_flags()
def concepts(
    data: o.Data,
    out: Annotated[Path, o.option(None, "The file to write: .yaml, .json, or else a concept per line.")],
    overwrite: Annotated[bool, o.option(None, "Replace that file if it exists.", "--overwrite")] = False,
    split: o.Split = None,
    writer: o.Writer = None,
    scorer: o.Scorer = None,
    endpoint: o.Endpoint = None,
    concepts_per_class: o.PerClass = None,
    concepts_from: o.ConceptsFrom = None,
    attribute_labels: o.AttributeLabels = None,
    captioner: o.Captioner = None,
    caption_prompt: o.CaptionPrompt = None,
    captions_per_class: o.CaptionsPerClass = None,
    rationales: o.Rationales = None,
    backbone: o.Backbone = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    *,
    form: TableFormat,
) -> None:
    """Propose concepts for labelled texts or pictures, as a file that you can edit."""
    if out.is_dir() or (out.exists() and not overwrite):
        raise FileExistsError(f"{out} exists. Choose another --out, or pass --overwrite to replace a file.")
    if not overwrite:
        refuse_existing(rationales, "--rationales")
    for_pictures = PictureFlags(
        concepts_from, attribute_labels, captioner, caption_prompt, captions_per_class, rationales
    )
    rows, text_columns = read_training_rows(
        data, form, split, (TextFlags(writer, scorer, endpoint), for_pictures), seed
    )
    where = choose_device(device)
    out.parent.mkdir(parents=True, exist_ok=True)

    if text_columns is None:
        proposed = picture_concepts(rows, for_pictures, choose_encoder(backbone, where), concepts_per_class, seed)
    else:
        refuse_flags({"backbone": backbone}, f"{data} holds texts")
        chat = choose_writer(writer, endpoint, where)
        judge = choose_scorer(scorer, chat, where)
        proposed = propose_concepts(rows, writer=chat, scorer=judge, concepts_per_class=concepts_per_class, seed=seed)
    if out.suffix.lower() in STRUCTURED_SUFFIXES:
        proposed.save(out)
    else:
        write_whole(out, "".join(f"{name}\n" for name in proposed.names).encode(form.encoding))
    for label in proposed.classes:
        print(printable(label))
        print("".join(f"  {printable(concept.name)}\n" for concept in proposed if label in concept.classes), end="")
    note(f"Wrote {len(proposed)} concepts to {out}. Edit them, then pass the file to `train --concepts`.")

"""Whether a classifier's concepts mean what they say."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..concepts import ConceptSet
from ..data.columns import read_texts
from ..data.concept_labels import label_sources, read_concept_labels, without_stored_labels
from ..data.images import ImageColumn
from ..labeling.embeddings import DualEncoder, ImageEmbedder
from ..labeling.languages import ENGLISH, MULTILINGUAL, models_for
from ..labeling.scorers import CosineScorer, EntailmentScorer, Scorer, as_scorer
from ..labeling.scoring import score_concepts
from ..pretrained.backbones import backbone_name
from .audit import Audit, AuditSettings, Estimate, resampled, share
from .audit_classifier import NONE_NAMED, Rows
from .metrics import concept_agreement, concept_auc, concept_aucs
from .pages import Plot

ConceptLabels = NDArray[np.float32]

# Labels for pairs that the model did not choose, labels for each concept's top rows, and their source.
Judged = tuple[ConceptLabels, ConceptLabels, str]

# The first of these that did not label the training rows.
JUDGES = (ENGLISH.quick_scorer, "cross-encoder/nli-deberta-v3-xsmall")
JUDGED_WINDOWS = 8
TOP_ROWS = 10
MOST_TOP_PAIRS = 1000
# Under these, a figure is flagged. Chance is 0.5 for the AUC and 0 for the gain.
LOWEST_AUC, LOWEST_PRECISION, LOWEST_GAIN = 0.65, 0.5, 0.02


def measure_text_truth(audit: Audit, rows: Rows, settings: AuditSettings, correctable: Any = True) -> None:
    names = ("concept_auc", "concept_auc_within_class", "top_example_precision")
    judge = partial(_judged_labels, rows, settings.scorer, settings.budget, settings.seed)
    if found := _true_labels(audit, rows, settings, judge, names, correctable):
        _measure_ranking(audit, rows, *found)


def measure_image_truth(audit: Audit, rows: Rows, settings: AuditSettings) -> None:
    names, judge = ("concept_agreement", "concept_agreement_gain"), partial(_encoder_labels, rows, settings.scorer)
    if found := _true_labels(audit, rows, settings, judge, names, correctable=rows.concepts > 0):
        _measure_shown(audit, rows, found[0], found[2])


def _true_labels(
    audit: Audit,
    rows: Rows,
    settings: AuditSettings,
    judge: Callable[[], Judged],
    names: Sequence[str],
    correctable: Any,
) -> Judged | None:
    """The user's own labels, or else the `judge`'s. Without any, the figures in `names` are skipped.

    `correctable` says which of the user's labels may be put in to measure accuracy, or is None if there is no class.
    """
    if not np.isnan(labels := own_labels(rows)).all():
        if correctable is not None:
            _measure_interventions(audit, rows, labels, correctable, settings.seed)
        return labels, labels, "your labels"
    lacking = "The data has no concept labels of your own"
    if correctable is not None:
        audit.skip(f"{lacking}.", "accuracy_with_true_concepts")
    if settings.scorer is None:
        audit.skip(f"{lacking}, and no scorer was to be used.", *names)
        return None
    try:
        return judge()
    except OSError as error:
        if settings.scorer != "auto":
            raise
        audit.skip(f"{lacking}, and no scorer loaded: {error}", *names)
        return None


def own_labels(rows: Rows) -> ConceptLabels:
    """Those that a scorer of the training rows wrote would only show that the model learned from it."""
    data, config = rows.data, rows.model.config
    if set(label_sources(data)) & set(config.label_sources or ()):
        data = without_stored_labels(data)
    labels = read_concept_labels(data, config.concept_names, [rows.column])
    labels[:, rows.model.bottleneck.kept.cpu().numpy() == 0] = np.nan
    return labels


def _judged_labels(rows: Rows, scorer: Any, budget: int, seed: int) -> Judged:
    config, kept = rows.model.config, np.flatnonzero(rows.model.bottleneck.kept.cpu().numpy())
    scorer, source = choose_judge(config, scorer)
    # Where concepts are many, a sample of them gets enough pairs each.
    kept = np.sort(
        np.random.default_rng(seed).permutation(kept)[: min(MOST_TOP_PAIRS // TOP_ROWS, max(1, budget // 20))]
    )
    concepts, texts = ConceptSet([config.concepts[index] for index in kept]), rows.data.select_columns([rows.column])
    scored = score_concepts(texts, concepts, scorer=scorer, budget=budget, text_column=rows.column, seed=seed)
    labels, top_labels = np.full((2, *rows.concepts.shape), np.nan, dtype=np.float32)
    labels[:, kept] = read_concept_labels(scored, concepts.names, [rows.column])
    wanted = _top_rows(rows.strengths[:, kept], np.ones_like(labels[:, kept], dtype=bool))
    top_labels[:, kept] = scorer.score(read_texts(texts, rows.column), concepts.descriptions, wanted)
    return labels, top_labels, source


def choose_judge(config: Any, scorer: Any) -> tuple[Scorer, str]:
    """The scorer that `audit`'s argument stands for, and what a sentence calls it."""
    used = " ".join(config.label_sources or ())
    is_foreign = set(getattr(config, "languages", None) or ()) - {"en"}
    models = MULTILINGUAL if is_foreign else models_for((), ConceptSet(config.concepts).descriptions)
    if scorer == "auto":
        judges = JUDGES if models == ENGLISH else [models.scorer]
        scorer = next((name for name in judges if name not in used), judges[0])
    if isinstance(scorer, str) and scorer not in ("cosine", "entailment"):
        windows = config.max_windows or (JUDGED_WINDOWS if config.reads_tokens else 1)
        settings: dict[str, Any] = {"max_windows": windows, "shortlister": CosineScorer(models.embedder)}
        scorer = EntailmentScorer(scorer, max_length=config.max_seq_length, **settings)
    if (scorer := as_scorer(scorer, models)).description in used:
        return scorer, f"{scorer.description}, which also labeled the training rows"
    return scorer, f"an independent scorer ({scorer.description})"


def _encoder_labels(rows: Rows, scorer: Any) -> Judged:
    """Each image's rank, from 0 to 1, by its cosine to a concept's text."""
    config = rows.model.config
    name = backbone_name(rows.model) if scorer == "auto" else scorer
    if not name:
        raise OSError("the model's dual encoder was not found. Name that as the scorer.")
    encoder = name if isinstance(name, DualEncoder) else DualEncoder(name)
    is_own = encoder.images.identity == ImageEmbedder.of(rows.model).identity
    embeds = rows.reading.states.cpu() if is_own else encoder.images.embed(ImageColumn(rows.data, rows.column))
    cosines = embeds @ encoder.embed_texts(ConceptSet(config.concepts).descriptions).T
    ranks = (cosines.argsort(0).argsort(0) + 0.5) / len(cosines)
    return (
        ranks.numpy(),
        ranks.numpy(),
        "the model's own dual encoder, which shares its mistakes" if is_own else "another dual encoder",
    )


def _top_rows(concepts: ConceptLabels, known: NDArray[np.bool_]) -> NDArray[np.bool_]:
    ranks = np.where(known, -concepts, np.inf).argsort(0, kind="stable").argsort(0)
    return known & (ranks < min(TOP_ROWS, max(1, len(concepts) // 10)))


def _measure_ranking(audit: Audit, rows: Rows, labels: ConceptLabels, top_labels: ConceptLabels, source: str) -> None:
    judged = np.flatnonzero(~np.isnan(labels).all(0))
    concepts, labels, top_labels = rows.strengths[:, judged], labels[:, judged], top_labels[:, judged]
    overall = resampled(concept_auc, concepts, labels)
    within = resampled(concept_auc, concepts, labels, rows.groups)
    sentence = f"By {source}, a row that has a concept outranks one that lacks it {overall[0]:.0%} of the time."
    lacking = f"By {source}, no concept is present in one row and absent from another"
    audit.add("concept_auc", overall, sentence, np.isnan(within[0]) and overall[0] < LOWEST_AUC, f"{lacking}.")
    sentence = f"Among rows of one class it is {within[0]:.0%}, where knowing the class alone would give 50%."
    if is_low := within[0] < LOWEST_AUC:
        sentence = (
            f"The concepts barely follow their names. Among rows of one class, one that has a concept by {source} "
            f"outranks one that lacks it only {within[0]:.0%} of the time, and chance is 50%."
        )
    audit.add("concept_auc_within_class", within, sentence, is_low, f"{lacking} of the same class.")

    top = _top_rows(concepts, ~np.isnan(top_labels)) & (rows.concepts[:, judged] > 0)
    precision = share(top_labels[top] > 0.5)
    sentence = f"By {source}, a concept is really there in {precision[0]:.0%} of the rows where it is most active."
    audit.add("top_example_precision", precision, sentence, precision[1][1] < LOWEST_PRECISION)
    columns = {
        "concept": [rows.model.config.concept_names[index] for index in judged],
        "auc": concept_aucs(concepts, labels).tolist(),
        "within_class": concept_aucs(concepts, labels, rows.groups).tolist(),
        "top_example_precision": (((top_labels > 0.5) & top).sum(0) / top.sum(0).clip(min=1)).tolist(),
    }
    records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    audit.tables["agreement_by_concept"] = sorted(records, key=lambda record: record["top_example_precision"])


def _measure_shown(audit: Audit, rows: Rows, labels: ConceptLabels, source: str) -> None:
    """Most concepts of an image are held at 0, present or not, so only those that are shown can be judged."""
    shown, known = (rows.concepts > 0) & rows.named[:, None], ~np.isnan(labels)
    if not shown.any():
        return audit.skip(NONE_NAMED, "concept_agreement", "concept_agreement_gain")
    agreement = resampled(concept_agreement, shown, labels)
    audit.add(
        "concept_agreement", agreement, f"By {source}, the concepts shown have a mean label of {agreement[0]:.2f}."
    )

    def gain(groups: NDArray[np.int64]) -> Estimate:
        members = groups[:, None] == np.unique(groups)
        usual = members.T @ np.nan_to_num(labels) / (members.T.astype(float) @ known).clip(min=1)
        beyond = labels - members @ usual
        return resampled(concept_agreement, shown, beyond, bounds=(-1, 1))

    overall = gain(np.zeros_like(rows.groups))
    sentence = f"That is {overall[0]:+.2f} beside the same concepts in any image."
    if is_low := overall[0] < LOWEST_GAIN:
        sentence = (
            f"The concepts barely follow their names. By {source}, one that is shown has a label of only "
            f"{overall[0]:+.2f} beside the same concept in any image."
        )
    audit.add("concept_agreement_gain", overall, sentence, is_low)
    within = gain(rows.groups)
    if max(map(abs, within[1])) < 1e-6:
        return audit.skip("The labels are the same for all images of a class.", "concept_agreement_gain_within_class")
    sentence = f"Beside the same concepts in images of the same class, it is {within[0]:+.2f}."
    audit.add("concept_agreement_gain_within_class", within, sentence)


def _measure_interventions(audit: Audit, rows: Rows, labels: ConceptLabels, correctable: Any, seed: int) -> None:
    correctable = ~np.isnan(labels) & correctable
    draws, points = np.random.default_rng(seed).random(labels.shape), []
    for part in (0, 0.25, 0.5, 0.75, 1):
        corrected = np.where(correctable & (draws < part), labels, rows.concepts)
        accuracy = share(rows.hits(rows.head_logits(torch.from_numpy(corrected))))
        points.append((part, accuracy[0]))
    sentence = (
        f"With your labels put in for the model's concepts, their head's accuracy goes from {points[0][1]:.1%} to "
        f"{accuracy[0]:.1%}. A fall means that the head relies on more than the names say."
    )
    audit.add("accuracy_with_true_concepts", accuracy, sentence)
    audit.tables["accuracy_as_concepts_are_corrected"] = [{"share": float(x), "accuracy": y} for x, y in points]
    audit.plots.append(Plot("True concepts", "share of concepts corrected", "accuracy", {"accuracy": points}))

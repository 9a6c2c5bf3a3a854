"""From captions to confirmed concepts, their maps, and people's corrections."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cb_transformers as cbt
from cb_transformers.data.concept_labels import label_sources, read_concept_labels
from cb_transformers.fitting import directions
from cb_transformers.fitting.familiarity import fit_whitening, unseen_embeddings
from cb_transformers.fitting.maps import fit_queries, smoothed
from cb_transformers.labeling import cache
from cb_transformers.labeling.picture_labels import caption_labels
from cb_transformers.reports.regions import Maps, seen_box
from cb_transformers.reports.review import images_to_check

from .. import tiny
from .. import tiny_vision as vision
from ..cli.test_commands import run

UNSAID = ["white foam", "thin stem"]


def train(folder, out, **options):
    lines, start = [], {} if "start_from" in options else {"backbone": folder / "encoder", "concepts": vision.CONCEPTS}
    settings = start | {"scorer": vision.WordScorer(), "epochs": 40, "on_summary": lines.append} | options
    return cbt.train(folder / "photos", out, **settings), lines[0]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Holds `photos` with captions, and a `model` of them."""
    folder = tmp_path_factory.mktemp("captioned")
    vision.save_captions(vision.save_images(folder / "photos", per_class=14))
    vision.save_encoder(folder / "encoder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "cached_assets_path", lambda name: folder)
        (folder / "summary.txt").write_text(train(folder, folder / "model")[1])
    return folder


def shown(model, label):
    return {each.name for each in cbt.explain(model, vision.typical_image(label), top=None).concepts}


def test_what_no_caption_says_is_listed_and_never_a_reason(photos):
    model, summary = cbt.load_model(photos / "model"), (photos / "summary.txt").read_text()
    assert [shown(model, each) for each in vision.CLASSES] == [
        {"red skin", "round shape"},
        {"green peel"},
        {"blue water"},
    ]
    assert model.unconfirmed_concepts == UNSAID
    assert "2 of 6 concepts could not be confirmed" in summary
    assert summary.endswith("white foam; thin stem")
    assert "a count of words, reading the images' own captions" in model.config.label_sources


def test_a_few_odd_training_images_do_not_make_strangers_familiar():
    train, new, strangers = torch.randn(3, 1000, 32, generator=torch.Generator().manual_seed(0))
    train[:20] *= 3
    whitening = fit_whitening(train, torch.zeros(32))
    own, other = ((F.linear(each, whitening).norm(dim=1) <= 1).float().mean() for each in (new, 2 * strangers))
    assert own > 0.93
    assert other < 0.01


def test_a_strange_image_gets_a_warning_and_no_reasons(photos):
    explanation = cbt.explain(cbt.load_model(photos / "model"), Image.new("RGB", (16, 16), "white"))
    assert (explanation.named, explanation.concepts) == (False, [])
    assert "not like anything" in explanation.warning


def test_one_mention_is_enough_and_each_claim_is_read_once():
    captions = [["red skin"], ["red skin", "a stem"], ["red skin", "red skin", "a stem"], ["no red skin"], []] * 4
    data = vision.image_data(20).add_column("captions", captions).add_column("thin stem", [0.25] * 20)
    scored = cbt.score_captions(data, ["red skin", "thin stem"], scorer=(scorer := vision.WordScorer()))
    labels = read_concept_labels(scored.remove_columns("thin stem"), ["red skin", "thin stem"])
    np.testing.assert_array_equal(labels[:5], [[each, 0.25] for each in (1, 1, 1, 0, np.nan)])
    assert len(scorer.pairs) == len(set(scorer.pairs)) < 8
    assert label_sources(scored) == ["a count of words, reading the images' own captions"]


@pytest.mark.parametrize(("score", "expected"), [(0.9, [[1, 0, 0], [0, 0, 0]]), (0.999, [[1, 1, 1], [0, 0, 0]])])
def test_a_ready_scorer_spreads_no_phrase_over_its_neighbors(score, expected):
    scorer = vision.WordScorer()
    scorer._score_batch = lambda pairs: [score] * len(pairs)
    labels = caption_labels([["white belly"], ["white"]], ["white belly", "white wing", "white eye"], scorer)
    assert labels.tolist() == expected


def test_stand_ins_for_new_images_are_harder_than_the_known_ones():
    centers, classes = 0.4 * torch.randn(10, 100), torch.arange(10).repeat(10)
    seen, new = (F.normalize(centers[classes] + torch.randn(100, 100)) for _ in range(2))
    means = F.normalize(F.one_hot(classes).float().T @ seen)[classes]
    known, imagined, real = (
        float((each * means).sum(1).mean()) for each in (seen, unseen_embeddings(seen, F.one_hot(classes)), new)
    )
    assert real - 0.05 < imagined < known


def test_a_small_budget_goes_to_the_closest_claims_whatever_the_concepts_share():
    concepts = [f"a fruit with {each}" for each in (*vision.CONCEPTS, "a b", "c d", "e f", "g h")]
    data = vision.captioned(vision.image_data(12)).map(lambda row: {"captions": [*row["captions"], "a fruit"]})
    scored = cbt.score_captions(data, concepts, scorer=(scorer := vision.WordScorer()), budget=10)
    assert len(scorer.pairs) == 10
    assert (read_concept_labels(scored, concepts)[:3, :3] > 0).tolist() == np.eye(3, dtype=bool).tolist()


def test_classes_without_captions_get_model_written_ones(tmp_path):
    settings = {"captioner": vision.save_captioner(tmp_path, "blip"), "captions_per_class": 2}
    scored = cbt.score_captions(vision.image_data(12), vision.CONCEPTS, scorer=vision.WordScorer(), **settings)
    assert np.isfinite(read_concept_labels(scored, vision.CONCEPTS)).sum(0).tolist() == [6] * 6
    assert label_sources(scored)[0].endswith(f"captions by {tmp_path.name}")


def test_a_held_out_score_is_that_of_a_fit_without_the_image(monkeypatch):
    monkeypatch.setattr(directions, "RIDGE", 0)
    embeds, labels = torch.randn(30, 4).double(), torch.rand(30, 1).double()
    direction, held_out = directions._ridge(embeds, labels, torch.ones(1, 4).double())
    others = directions._ridge(embeds[1:], labels[1:], torch.ones(1, 4).double())[0]
    predicted = (embeds[0] - embeds[1:].mean(0)) @ others.T + labels[1:].mean()
    assert float(held_out[0] - embeds.mean(0) @ direction.T + labels.mean()) == pytest.approx(float(predicted))


@pytest.mark.parametrize("has_guess", [True, False])
def test_a_map_finds_a_part_that_nobody_marked(has_guess):
    patches, part, has_it = torch.randn(80, 64, 16), torch.randn(16), torch.arange(80) % 2 == 0
    corners = torch.randint(0, 6, (80, 2))
    for image in has_it.nonzero()[:, 0]:
        down, across = corners[image]
        patches[image].view(8, 8, 16)[down : down + 3, across : across + 3] += part
    poor = F.normalize(part, dim=0) + 3 * F.normalize(torch.randn(16), dim=0)

    def hits(query):
        peaks = smoothed(patches[has_it] @ query, 8, 8).flatten(1).argmax(1)
        return ((torch.stack([peaks // 8, peaks % 8], 1) - corners[has_it] - 1).abs() <= 1).all(1).float().mean()

    guess = (lambda states: poor[None] @ states.mT) if has_guess else lambda states: None
    [query] = fit_queries(patches.half(), torch.full((80, 2), 8), has_it[:, None].float() - 0.5, guess)
    assert hits(query) > 0.95
    assert F.cosine_similarity(query, part, dim=0) > 0.9 > F.cosine_similarity(poor, part, dim=0)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_each_reason_has_the_map_of_the_forward_pass(family, tmp_path):
    model, data = vision.classifier(family), vision.captioned(vision.image_data(30))
    data = cbt.score_captions(data, vision.CONCEPTS, scorer=vision.WordScorer())
    cbt.CBTrainer(model, tiny.arguments(tmp_path, max_steps=40), train_dataset=data).train()
    explanation = cbt.explain(model.eval(), vision.typical_image("lime"), intervene={"red skin": 0.1})
    evidence = {each.name: each.evidence for each in explanation.concepts}
    assert evidence["red skin"] is None
    scores = model(**vision.batch(model, ["lime"])).evidence_patches[0]
    assert scores.any(1).tolist() == [True] * 4 + [False] * 2
    assert evidence["green peel"] == Maps(scores.detach(), (2, 2), evidence["green peel"].box).region(1)
    assert evidence["green peel"].text in str(explanation)
    assert explanation.to_html().count("data:image/jpeg") == 2
    written = json.loads(json.dumps(explanation.to_dict()))["concepts"][0]["evidence"]
    assert list(written) == ["map", "peak", "box"]


@pytest.mark.parametrize(("family", "size"), [("clip", (200, 100)), ("clip", (100, 160)), ("siglip", (200, 100))])
def test_a_peak_is_where_the_encoder_saw_it_however_the_image_was_cropped(family, size):
    processor, image = vision.image_processor(family), Image.new("RGB", size)
    x, y = round(0.6 * size[0]), round(0.35 * size[1])
    image.paste("white", (x - 9, y - 9, x + 9, y + 9))
    brightness = processor([image], return_tensors="pt").pixel_values[0, :1].flatten(1)
    region = Maps(brightness, (16, 16), seen_box(processor, size)).region(0)
    assert region.peak == pytest.approx((0.6, 0.35), abs=0.05)
    drawn = region.drawn_on(Image.new("RGB", size, "red"))
    assert drawn.getpixel((x, y))[0] > 200 > 100 > drawn.getpixel((1, 1))[0]


@given(st.lists(st.floats(-3, 3), min_size=1, max_size=90))
def test_the_images_to_check_are_each_row_once_and_start_with_the_strongest(presence):
    rows = images_to_check(np.array(presence))
    assert sorted(rows) == list(range(len(presence)))
    assert presence[rows[0]] == max(presence)


def test_answers_to_a_review_confirm_one_concept_and_end_another(photos, tmp_path):
    asked, page = tmp_path / "asked.csv", tmp_path / "asked.html"
    run("review", photos / "model", photos / "photos", "--out", asked, "--html", page, "--count", 240)
    rows = list(csv.DictReader(asked.read_text("utf-8-sig").splitlines()))
    assert [len({row["concept"] for row in rows[start : start + 20]}) for start in (0, 20)] == [1, 1]
    assert page.read_text().count("<figure>") == len(rows) == 240
    for row in rows:
        is_sea = Path(row["path"]).parent.name == "sea"
        row["value"] = {"white foam": "yes" if is_sea else "no", "round shape": "no"}.get(row["concept"], "")
    Dataset.from_list(rows).to_csv(asked)
    scorer = vision.WordScorer()
    model, summary = train(photos, tmp_path / "new", start_from=photos / "model", corrections=asked, scorer=scorer)
    assert (shown(model, "sea"), shown(model, "cherry")) == ({"blue water", "white foam"}, {"red skin"})
    assert all(each.evidence for each in cbt.explain(model, vision.typical_image("sea")).concepts)
    assert "The model agrees with 80 of them" in summary
    assert "on 3 validation rows" in summary
    assert scorer.pairs == []
    again = train(photos, tmp_path / "again", corrections=asked)[0]
    torch.testing.assert_close(again.bottleneck.directions, model.bottleneck.directions)


def test_going_on_labels_only_the_new_concept(photos, tmp_path):
    concepts, scorer = ["blue water", cbt.Concept("rind", "green peel"), "a round shape"], vision.WordScorer()
    model = train(photos, tmp_path / "new", start_from=photos / "model", concepts=concepts, scorer=scorer)[0]
    assert [shown(model, each) for each in vision.CLASSES] == [{"a round shape"}, {"rind"}, {"blue water"}]
    assert {concept for _, concept in scorer.pairs} == {"The picture shows a round shape."}


@pytest.mark.parametrize("path", ["sea0.png", "SEA\\Sea0.PNG", "beside.png"])
def test_a_correction_names_an_image_by_the_end_of_its_path_or_as_a_file(path, photos, tmp_path):
    vision.image("sea", 0).save(tmp_path / "beside.png")
    (file := tmp_path / "answers.csv").write_text(f"Image;Concept;Value\n{path};Blue Water;No\n")
    summary = train(photos, tmp_path / "new", start_from=photos / "model", corrections=file, epochs=1)[1]
    assert "blue water (0 yes, 1 no): 1 of 1, from 0" in summary


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,concept,value\nnone.png,red skin,no", "names 'none.png', which is neither in the data nor a file"),
        ("path,concept,value\nanswers.csv,red skin,no", "answers.csv is broken"),
        ("path,concept,value\nsea0.png,red skins,no", "unknown concept 'red skins'"),
        ("path,concept,value\nsea0.png,red skin,no\nsea/sea0.png,red skin,yes", "different values"),
        ("text,concept,value\nsea0.png,red skin,no", "need the columns path, concept and value"),
    ],
)
def test_a_bad_correction_is_named_before_any_slow_step(table, message, photos, tmp_path):
    (file := tmp_path / "answers.csv").write_text(table)
    with pytest.raises(ValueError, match=message):
        train(photos, tmp_path / "new", corrections=file, scorer=(scorer := vision.WordScorer()))
    assert scorer.pairs == []


def test_images_that_are_no_files_are_reviewed_by_their_digest(photos, tmp_path):
    data = vision.image_data(30)
    rows = cbt.review(cbt.load_model(photos / "model"), data, count=3).map(lambda row: {"value": "no"})
    assert all(path.startswith("#") for path in rows["path"])
    lines = []
    cbt.train(data, tmp_path / "new", start_from=photos / "model", corrections=rows, epochs=1, on_summary=lines.append)
    assert "Learned 3 corrections of 3 images" in lines[0]

"""From captions to concepts."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cb_transformers as cbt
from cb_transformers.data.images import ImageColumn
from cb_transformers.labeling.embeddings import DualEncoder
from cb_transformers.labeling.rationales import ClassNames, caption_phrases

from .. import tiny_vision as vision

CAPTIONS = {
    "cherry": "A cherry with red skin and blue water in the background.",
    "lime": "The limes have a green peel, without red skin.",
    "sea": "It is blue water.",
}


class KnowingEncoder(DualEncoder):
    """A random tower for images, whose text for a color is the mean of that color's images."""

    def embed_texts(self, texts):
        means = self.images.embed(ImageColumn(vision.image_data(12, seed=5))).view(4, 3, -1).mean(0)
        known = dict(zip(["red skin", "green peel", "blue water"], means - means.mean(0), strict=True))
        return F.normalize(torch.stack([known.get(text, torch.zeros(32)) for text in texts]))


class RecordingCaptioner(cbt.Captioner):
    def caption(self, images, rows):
        self.rows = rows
        return [CAPTIONS[vision.CLASSES[row % 3]] for row in rows]


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    return KnowingEncoder(vision.save_encoder(tmp_path_factory.mktemp("encoder")))


def captioned(classes=vision.CLASSES):
    data = vision.image_data()
    return data.add_column("captions", [CAPTIONS[label] if label in classes else None for label in data["label"]])


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        ("This bird has a long black bill.", ["bird", "long black bill", "black bill", "bill"]),
        ("Blue-grey wings, 2 legs and no visible tail", ["blue-grey wings", "wings", "legs"]),
        ("red\ufffd\ufffdcrown", ["red crown", "crown"]),
        ("The image shows it.", []),
    ],
)
def test_a_captions_phrases(caption, phrases):
    assert caption_phrases(caption) == phrases


def test_a_class_name_is_no_concept():
    names = ClassNames(["017.Gray_Wolf", "blue+whale"])
    phrases = ["wolves", "large blue whales", "white wolf", "gray fur", "blue water"]
    assert [names.restated_by(phrase) for phrase in phrases] == [True, True, True, False, False]
    assert not ClassNames(["healthy leaf", "spotted leaf"]).restated_by("yellow leaf")


def test_the_concepts_are_the_phrases_that_fit_their_images_and_tell_the_classes_apart(knowing):
    selection = cbt.select_rationales(captioned(), encoder=knowing)
    assert [(each.name, each.classes) for each in selection.concepts] == [
        ("red skin", ("cherry",)),
        ("green peel", ("lime",)),
        ("blue water", ("sea",)),
    ]
    first = selection.pictures[0]
    assert (first.row, first.labels, first.captions) == (0, ["cherry"], [CAPTIONS["cherry"]])
    scores = {each.phrase: each.score for each in first.rationales}
    assert next(iter(scores)) == "red skin"
    assert scores["red skin"] > 0.3 > scores["blue water"]
    assert cbt.propose_concepts(captioned(), encoder=knowing).names == selection.concepts.names


def test_only_a_sample_of_the_classes_without_captions_is_captioned(knowing):
    captioner = RecordingCaptioner()
    selection = cbt.select_rationales(captioned(["lime"]), encoder=knowing, captioner=captioner, captions_per_class=3)
    assert Counter(vision.CLASSES[row % 3] for row in captioner.rows) == {"cherry": 3, "sea": 3}
    assert len(selection.pictures) == 8 + 6


def test_captions_that_only_name_the_class_are_refused(knowing):
    data = vision.image_data()
    with pytest.raises(ValueError, match="hold no phrase but the classes' names"):
        cbt.select_rationales(data.add_column("caption", list(data["label"])), encoder=knowing)


@pytest.mark.parametrize("family", ["blip", "chat"])
def test_captioning_resumes_and_gives_each_image_what_it_would_get_alone(family, tmp_path, monkeypatch):
    folder, images = vision.save_captioner(tmp_path, family), ImageColumn(vision.image_data(4))
    captioner = cbt.Captioner(folder, batch_size=2, dtype=torch.float32)
    alone = [captioner._describe([images.open(row)])[0] for row in range(4)]
    assert len(set(alone)) > 1
    assert captioner.caption(images, [0, 1]) == alone[:2]

    again, seen = cbt.Captioner(folder, dtype=torch.float32), []
    describe = again._describe
    monkeypatch.setattr(again, "_describe", lambda images: seen.extend(images) or describe(images))
    assert again.caption(images, range(4)) == alone
    assert np.array_equal(seen, [images.open(2), images.open(3)])

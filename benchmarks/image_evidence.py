"""The image classifier's maps, what it says of strange images, and what people's answers teach it."""

import argparse
import json
import operator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import cb_transformers as cbt
from cb_transformers.data.images import ImageColumn
from cb_transformers.labeling.embeddings import DEFAULT_ENCODER, DualEncoder
from cb_transformers.reports.review import IMAGES_A_CONCEPT, images_to_check
from cb_transformers.tasks import task_of

from .common import interval, print_table, time_ratio
from .image_methods import Methods
from .image_sets import SUBSETS, load_image_set
from .images import agreements, known_interval

PARTS = ["strangers", "answers", "pointing", "covering", "speed"]
# The last word of an attribute's name, and people's points for that part.
BIRD_PARTS = {name: [name] for name in ("back", "belly", "breast", "crown", "forehead", "nape", "tail", "throat")}
BIRD_PARTS |= {"bill": ["beak"], **{name: [f"left {name}", f"right {name}"] for name in ("eye", "leg", "wing")}}
NEAR, POINTED_IMAGES = 0.1, 200
COVERED_SHARE, COVERED_IMAGES = 0.1, 50


class Trial:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.encoder = options, DualEncoder(options.encoder)
        self._models: dict[str, Any] = {}

    @cached_property
    def sets(self) -> dict[str, Methods]:
        loaded = {name: load_image_set(self.options.data / name, self.options.split) for name in self.options.sets}
        return {name: Methods(data, self.encoder, "", seed=0) for name, data in loaded.items()}

    def model(self, name: str) -> Any:
        if name not in self._models:
            self._models[name] = self.sets[name].trained(with_maps=True)
        return self._models[name]

    def sample(self, name: str, count: int) -> tuple[Any, Any]:
        """Some held-out images whose decisions are named, and their explanations."""
        named = self.sets[name].answer(self.model(name)).named
        rows = self.sets[name].data.held_out.select(
            np.random.default_rng(0).permutation(np.flatnonzero(named))[:count]
        )
        return ImageColumn(rows), cbt.explain(self.model(name), rows, top=None)

    def strangers(self) -> None:
        """The two sets of birds are no strangers to each other."""
        table = []
        for name in self.sets:
            named = {
                other: self.model(name)(image_embeds=methods.embeds[1]).named.float().mean()
                for other, methods in self.sets.items()
            }
            table.append([name, *("" if n != name and n[:3] == name[:3] else f"{x:.3f}" for n, x in named.items())])
        print_table(["named by the model of", *self.sets], table)

    def answers(self) -> None:
        """Half of the labeled images answer for the others. On validation, votes are drawn from the class's mean."""
        if "sun23" not in self.sets:
            return
        methods, generator = self.sets["sun23"], np.random.default_rng(0)
        labels, embeds = methods.data.human_labels, methods.embeds[1]
        votes = labels if self.options.split == "test" else generator.binomial(3, labels) / 3
        halves = np.array_split(generator.permutation(np.flatnonzero(~np.isnan(labels[:, 0]))), 2)
        presence = task_of(self.model("sun23"), "answers").presence(embeds).numpy()
        before = methods.answer(self.model("sun23")).shown
        after = torch.zeros_like(before)
        for asked, measured in (halves, halves[::-1]):
            said = np.full(votes[asked].shape, np.nan, np.float32)
            for concept in range(said.shape[1]):
                rows = images_to_check(presence[asked, concept])[:IMAGES_A_CONCEPT]
                said[rows, concept] = votes[asked][rows, concept] > 0.5
            corrected = methods.trained(answers=(embeds[asked], torch.from_numpy(said)))
            after[measured] = methods.answer(corrected).shown[measured]
        table, rows = [], np.concatenate(halves)
        for title, shown in (("no answers", before[rows]), (f"{IMAGES_A_CONCEPT} a concept", after[rows])):
            counts = [f"{shown.any(1).float().mean():.3f}", f"{shown.sum() / shown.any(1).sum():.1f}"]
            table.append([title, *counts, *map(known_interval, agreements(shown, labels[rows]))])
        print_table(["sun23", "named", "concepts per image", "agreement", "its gain"], table)

    def pointing(self) -> None:
        """Beside each part's mean place in the training images."""
        if (name := "cub100_crops") not in self.sets:
            return
        lines = (self.options.data / name / "parts.jsonl").read_text(encoding="utf-8").splitlines()
        points = {str(self.options.data / name / each["path"]): each["parts"] for each in map(json.loads, lines)}

        def places(path: Any, part: str) -> list[list[float]]:
            return [points[path][each] for each in BIRD_PARTS.get(part, ()) if each in points[path]]

        known = ImageColumn(self.sets[name].data.train).paths()
        usual = {part: np.mean([at for path in known for at in places(path, part)], 0) for part in BIRD_PARTS}
        hits: dict[str, list[list[bool]]] = {}
        images, explanations = self.sample(name, POINTED_IMAGES)
        for path, explanation in zip(images.paths(), explanations, strict=True):
            for each in explanation.concepts:
                if true := places(path, part := each.name.split()[-1]):
                    gaps = np.linalg.norm(np.array([each.evidence.peak, usual[part]])[:, None] - true, axis=-1)
                    for key in ("all", part):
                        hits.setdefault(key, []).append((gaps.min(1) <= NEAR).tolist())
        table = [[key, str(len(found)), *map(interval, zip(*found, strict=True))] for key, found in hits.items()]
        print_table(["part", "concepts shown", "the peak is near", "a fixed place is"], table)

    def covering(self) -> None:
        """Gray covers the highest tenth of the top reason's map, or that shape moved to where it overlaps least."""
        table, generator = [], np.random.default_rng(0)
        for name in self.sets:
            (images, explanations), model, falls = self.sample(name, COVERED_IMAGES), self.model(name), []
            whole = self.encoder.images.embed(images)
            for row, explanation in enumerate(explanations):
                weights = np.array((top := explanation.concepts[0]).evidence.map)
                mask = (-weights).ravel().argsort().argsort().reshape(weights.shape) < COVERED_SHARE * weights.size
                moved = [np.roll(mask, shift, (0, 1)) for shift in generator.integers(len(mask), size=(50, 2))]
                both = [covered(images.open(row), each) for each in (mask, min(moved, key=lambda m: (m & mask).sum()))]
                embeds = self.encoder.images.compute(list(map(self.encoder.images.pixels, both))).embeds
                read = task_of(model, "covering").presence(torch.cat([whole[row, None], embeds.cpu()]))
                read = read[:, model.config.concept_names.index(top.name)]
                falls.append((read[0] - read[1:]).tolist())
            here, elsewhere = zip(*falls, strict=True)
            gap = interval(here, elsewhere, statistic=operator.sub)
            table.append([name, interval(here), interval(elsewhere), gap])
        print_table(["the fall in presence", "with its evidence covered", "elsewhere", "difference"], table)

    def speed(self) -> None:
        """Both open and prepare their images."""
        name = self.options.sets[0]
        model, rows = self.model(name), self.sets[name].data.held_out.select(range(8))

        @torch.no_grad()
        def stock() -> None:
            model.backbone(**model.processing_class(list(rows["image"]), return_tensors="pt").to(model.device))

        print_table(
            ["explain, s", "the encoder, s", "ratio"], [time_ratio(lambda: cbt.explain(model, rows), stock, 7)]
        )


def covered(image: Image.Image, mask: Any) -> Image.Image:
    image.paste((128, 128, 128), mask=Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST))
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the subsets")
    parser.add_argument("--sets", nargs="+", choices=SUBSETS, default=SUBSETS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="tune on validation only")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    trial = Trial(options := parser.parse_args())
    for part in options.parts:
        getattr(trial, part)()


if __name__ == "__main__":
    main()

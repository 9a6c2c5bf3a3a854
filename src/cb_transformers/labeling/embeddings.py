"""A dual encoder's embeddings, computed once and kept on disk for every later epoch and run."""

import base64
import hashlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from ..data.images import ImageColumn
from ..modeling.checkpoints import offloaded_weights
from ..modeling.modeling_viral import embed_pixels, find_image_processor, patch_states
from ..pretrained import VIRALForImageClassification
from ..pretrained.backbones import embed_texts, evaluating, vision_tower
from .cache import cached_map
from .local_model import LocalModel

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
EMBEDDING_BATCH_SIZE = 16
EMBEDDING = "Embedding images"
# Of the images whose patches are kept: 650 for SigLIP base.
PATCH_BYTES = 196_000_000


class Sight(NamedTuple):
    """`(images, width)` unit vectors, and the `(images, patches, width)` states that they were pooled from."""

    embeds: Tensor
    patches: Tensor


def embed_pictures(model: VIRALForImageClassification, data: Dataset, *, image_column: str = "image") -> Tensor:
    """An image classifier's `(rows, width)` unit embeddings of the images, which it takes as `image_embeds`.

    They are cached on disk by the content of the files and of the tower's weights.

    Args:
        model: An image classifier.
        data: Rows with a column of images.
        image_column: The column of images.

    Returns:
        A vector per row.

    Example:
        ```python
        out = model(image_embeds=cbt.embed_pictures(model, images))
        ```
    """
    return ImageEmbedder.of(model).embed(ImageColumn(data, image_column))


class ImageEmbedder:
    """Caches by the content of the weights and of each file, so a dual encoder and a model built on it share."""

    def __init__(self, tower: PreTrainedModel, projection: nn.Module | None, processor: Any) -> None:
        if processor is None:
            raise ValueError("The model came without an image processor. Pass one as `processing_class`.")
        self.tower, self.projection, self.processor = tower, projection, processor

    @classmethod
    def of(cls, model: VIRALForImageClassification) -> "ImageEmbedder":
        return cls(model.backbone, model.visual_projection, model.processing_class)

    def embed(self, images: ImageColumn, rows: Sequence[int] | None = None) -> Tensor:
        """Unit vectors for `rows`, by default all. The files are checked first, and copies are embedded once."""
        digests, open_image = images.by_digest(rows)
        return cached_vectors(
            lambda batch: self.compute([self.pixels(open_image(digest)) for digest in batch]).embeds,
            digests,
            self.identity,
            EMBEDDING,
        )

    def patch_sample(self, images: ImageColumn) -> tuple[Sight, Tensor]:
        """A fixed sample in half precision, and each one's rows and columns. `embed` then has these cached too."""
        config, embeds = self.tower.config, dict[str, Tensor]()
        places = getattr(config, "num_patches", None) or (config.image_size // config.patch_size) ** 2
        rows = np.random.default_rng(0).permutation(len(images))[: PATCH_BYTES // (2 * places * config.hidden_size)]
        digests, open_image = images.by_digest(rows.tolist())

        def with_grids(batch: list[str]) -> Tensor:
            sight = self.compute(pixels := [self.pixels(open_image(digest)) for digest in batch])
            embeds.update(zip(batch, sight.embeds, strict=True))
            grids = torch.tensor([self.grid(each) for each in pixels]).to(sight.patches)
            return torch.cat([grids, sight.patches.flatten(1)], dim=1)

        found = cached_vectors(with_grids, digests, self.identity, "Reading patches", "<f2")
        if embeds:
            cached_vectors(
                lambda batch: torch.stack(list(map(embeds.__getitem__, batch))), list(embeds), self.identity, EMBEDDING
            )
        patches = found[:, 2:].unflatten(1, (-1, config.hidden_size))
        return Sight(self.embed(images, rows.tolist()), patches), found[:, :2].long()

    def grid(self, pixels: Mapping[str, Tensor]) -> tuple[int, int]:
        """An image's rows and columns of patches. Any further patches are padding."""
        if "spatial_shapes" in pixels:
            rows, columns = pixels["spatial_shapes"][0].tolist()
        else:
            rows, columns = (side // self.tower.config.patch_size for side in pixels["pixel_values"].shape[-2:])
        return rows, columns

    def pixels(self, image: Any) -> Mapping[str, Tensor]:
        """One at a time, so that a batch of large photographs is never in memory whole."""
        return self.processor([image], return_tensors="pt")

    def compute(self, pixels: Collection[Mapping[str, Tensor]]) -> Sight:
        # Under a `device_map` that put the tower on disk, its hooks move the inputs.
        device = torch.device("cpu") if self.tower.device.type == "meta" else self.tower.device
        inputs = {name: torch.cat([each[name] for each in pixels]).to(device) for name in next(iter(pixels))}
        with evaluating(self.tower), torch.autocast(device.type, enabled=False):
            embeds, outputs = embed_pixels(self.tower, self.projection, **inputs)
            return Sight(embeds, patch_states(self.tower, outputs).float())

    def embed_each(self, patches: Tensor) -> Tensor | None:
        """Each patch as if it were a whole image. CLIP has no such head, and its patches do not follow texts."""
        if not hasattr(self.tower, "head"):
            return None
        with evaluating(self.tower):
            alone = patches.flatten(0, 1)[:, None].to(self.tower.head.probe)
            return F.normalize(self.tower.head(alone).float(), dim=-1).unflatten(0, patches.shape[:2]).cpu()

    @cached_property
    def identity(self) -> str:
        settings = {key: value for key, value in self.processor.to_dict().items() if key != "processor_class"}
        checksum = hashlib.sha256(repr(sorted(settings.items())).encode())
        for module in filter(None, [self.tower, self.projection]):
            for tensor in (module.state_dict() | dict(offloaded_weights(module))).values():
                checksum.update(tensor.flatten().view(torch.uint8).cpu().numpy().data)
        return checksum.hexdigest()


class DualEncoder(LocalModel):
    """CLIP, SigLIP or SigLIP 2, in float32 as a saved model's tower is."""

    auto_class = AutoModel

    def __init__(
        self, model: str | os.PathLike = DEFAULT_ENCODER, *, device: str | torch.device | None = None
    ) -> None:
        super().__init__(model, EMBEDDING_BATCH_SIZE, device, torch.float32)

    @cached_property
    def images(self) -> ImageEmbedder:
        return ImageEmbedder(*vision_tower(self.model), find_image_processor(self.model_name, {}))

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        def compute(batch: list[str]) -> Tensor:
            return embed_texts(self.model, self.tokenizer, [self.as_text(text.lower()) for text in batch])

        return cached_vectors(compute, texts, self.identity, "Embedding phrases")


def cached_vectors(
    compute: Callable[[list[str]], Tensor], items: Sequence[str], identity: str, task: str, dtype: str = "<f4"
) -> Tensor:
    def encoded(batch: list[str]) -> list[str]:
        return [base64.b64encode(row.tobytes()).decode() for row in compute(batch).cpu().numpy().astype(dtype)]

    answers = cached_map(encoded, items, identity=[task, identity], batch_size=EMBEDDING_BATCH_SIZE, task=task)
    return torch.from_numpy(np.stack([np.frombuffer(base64.b64decode(answer), dtype) for answer in answers]))

"""The rows of an image classifier: embeddings, computed once."""

import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel

from ..concepts.picture_embeddings import embed_pictures
from ..data.columns import require_dataset
from .rows import column_tensor

EMBEDS = "image_embeds"


def embeddings(model: PreTrainedModel, data: Dataset, image_column: str) -> Tensor:
    """A unit vector per row: the column `image_embeds` if there is one, or else the pictures' own."""
    require_dataset(data)
    if EMBEDS not in data.column_names:
        embeds = embed_pictures(model, data, image_column=image_column)
    elif (embeds := column_tensor(data, EMBEDS)).shape[1:] != (model.config.state_size,):
        raise ValueError(f"The column {EMBEDS!r} must hold {model.config.state_size} numbers in each row.")
    return F.normalize(embeds.float(), dim=-1)

"""Finding the backbone that a model was built on."""

from pathlib import Path

from transformers import PreTrainedModel

from ...models.base_of_adapter import BASE
from ...models.configuration_concepts import folder_digest


def backbone_name(model: PreTrainedModel) -> str | None:
    """Its Hub name or folder. A save keeps only a hash of a folder's path, so that is looked for beside the model's
    folder and in the working directory."""
    if model.config.backbone_name or not model.config.backbone_digest:
        return model.config.backbone_name
    folder = Path(model.name_or_path).absolute()
    places = ((folder.parent if folder.name == BASE else folder).parent, Path.cwd())
    paths = (path for place in places for path in place.glob("*"))
    return next((str(path) for path in paths if folder_digest(path) == model.config.backbone_digest), None)

"""The image classifier's config."""

import math
from typing import Any

from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_concepts import ClassifierConfig


class VIRALConfig(ClassifierConfig):
    """
    Args:
        vision_config: The config of the dual encoder's vision tower.
        has_projection: Whether a linear map takes the tower's output into the space of the texts, as in CLIP.
        concepts_per_image: The most concepts that are active in a picture.
        gate_temperature: The paper's tau. The lower it is, the closer training's soft gate is to the hard choice.
        concept_spread: From 0, where a concept may be chosen for every picture, to 1, where all are used equally.
        embedding_noise: The noise that training adds to a picture's embedding, in standard deviations.
    """

    model_type = "viral"
    backbone_key = "vision_config"
    sub_configs_defaults = {"vision_config": SubConfigSpec(config_class=AutoConfig, model_type="siglip_vision_model")}

    vision_config: Any = None
    has_projection: bool = False
    concepts_per_image: int = 10
    gate_temperature: float = 0.5
    concept_spread: float = 0.5
    embedding_noise: float = 1.25

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if not isinstance(self.concepts_per_image, int) or self.concepts_per_image < 1:
            raise ValueError(f"`concepts_per_image` must be a whole number above 0, got {self.concepts_per_image!r}.")
        if not 0 < self.gate_temperature < math.inf:
            raise ValueError(f"`gate_temperature` must be finite and above 0, got {self.gate_temperature}.")
        if not 0 <= self.concept_spread <= 1:
            raise ValueError(f"`concept_spread` must lie between 0 and 1, got {self.concept_spread}.")
        if not 0 <= self.embedding_noise < math.inf:
            raise ValueError(f"`embedding_noise` must be finite and not negative, got {self.embedding_noise}.")

"""The configs of the two CB-LLM models."""

from collections import Counter
from typing import Any, Literal

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .concept import Concept

FORMAT_VERSION = 1


class CBLLMConfig(PreTrainedConfig):
    """What the two models have in common.

    Args:
        text_config: The backbone's config.
        concept_names: The concepts, in the order of the last dimension of `out.concepts`.
        concept_descriptions: The descriptions of the concepts that have one, by name.
        concept_classes: The classes under which a concept was listed, by name.
        concepts_supervised: False after training with `concept_loss_weight=0`, when the names mean nothing.
        max_seq_length: The number of tokens to which training cut its texts.
        format_version: The version of the saved format. A newer one than this code knows is refused.
    """

    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="gpt2")}
    keys_to_ignore_at_inference = [
        "cache",
        "hidden_states",
        "attentions",
        "concepts",
        "predicted_concepts",
        "loss_terms",
    ]

    text_config: Any = None
    concept_names: list[str] = ()  # type: ignore[assignment]  # a dataclass default must be immutable
    concept_descriptions: dict[str, str] | None = None
    concept_classes: dict[str, list[str]] | None = None
    concepts_supervised: bool = True
    max_seq_length: int | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, and this code reads versions up to "
                f"{FORMAT_VERSION}. Upgrade cb-transformers to open it."
            )
        self.concept_names = list(self.concept_names)
        _refuse_repeats("concept", self.concept_names)
        if isinstance(self.text_config, PreTrainedConfig):
            # The parent would reset this on the object it was given, and a live backbone would lose its causal mask.
            kwargs.setdefault("attn_implementation", self.text_config._attn_implementation)
        super().__post_init__(**kwargs)

    @property
    def num_concepts(self) -> int:
        return len(self.concept_names)

    @property
    def concepts(self) -> list[Concept]:
        descriptions, classes = self.concept_descriptions or {}, self.concept_classes or {}
        return [Concept(name, descriptions.get(name), tuple(classes.get(name, ()))) for name in self.concept_names]


class CBLLMSequenceClassificationConfig(CBLLMConfig):
    """The text classifier's config. Its classes are in `id2label`, as in any classifier's.

    Args:
        recipe: "default", or "published" for the concept layer and the training of the CB-LLM paper.
        max_windows: Above 1, a text longer than `max_seq_length` is read in windows of that length, and is cut only
            after this many.
        window_frame: How many special tokens open and close a text, and so each window. Training fills it in.
        text_columns: The columns of a table that the command line trained on, and reads again to predict.
        state_size: The width of the backbone's last hidden state; by default its `hidden_size`.
    """

    model_type = "cbllm_sequence_classification"

    recipe: Literal["default", "published"] = "default"
    max_windows: int = 1
    window_frame: list[int] | None = None
    text_columns: list[str] | None = None
    state_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.state_size = self.state_size or self.text_config.hidden_size
        _refuse_repeats("label", list(self.id2label.values()))
        if self.recipe not in ("default", "published"):
            raise ValueError(f"`recipe` must be 'default' or 'published', got {self.recipe!r}.")
        if self.max_windows < 1:
            raise ValueError(f"`max_windows` must be at least 1, got {self.max_windows}.")
        if self.problem_type not in (None, "single_label_classification", "multi_label_classification"):
            raise ValueError(
                "`problem_type` must be 'single_label_classification' or 'multi_label_classification', "
                f"got {self.problem_type!r}."
            )
        if self.num_labels < (1 if self.multi_label else 2):
            raise ValueError(f"A classifier needs at least two labels, got {list(self.id2label.values())}.")

    @property
    def class_names(self) -> list[str]:
        """In the order of the logits, which a loaded `id2label` need not have."""
        return [self.id2label[index] for index in range(self.num_labels)]

    @property
    def multi_label(self) -> bool:
        return self.problem_type == "multi_label_classification"

    def tokens_read(self, window: int) -> int:
        """The length at which a text is cut, if a window holds `window` tokens."""
        return window + (self.max_windows - 1) * (window - sum(self.window_frame or ()))


class CBLLMCausalLMConfig(CBLLMConfig):
    """The language model's config.

    Args:
        exclusive: Whether a text has exactly one of the concepts (a softmax) or any number of them (sigmoids).
        eraser_rank: The most directions that the eraser may remove. By default, as many as the concepts span, up
            to an eighth of the width.
        low_rank_size: The rank of the learned correction to the unsupervised part.
        state_size: The width of the backbone's last hidden state; by default its `hidden_size`.
        lm_head_bias: Whether the pretrained head has a bias.
        tie_word_embeddings: Whether that head shares the input embeddings' weight.
    """

    model_type = "cbllm_causal_lm"

    exclusive: bool = True
    eraser_rank: int | None = None
    low_rank_size: int = 16
    state_size: int | None = None
    lm_head_bias: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.state_size = self.state_size or self.text_config.hidden_size
        if self.exclusive and self.num_concepts == 1:
            raise ValueError("A single concept has no rival to exclude: add another, or pass `exclusive=False`.")
        if self.eraser_rank is None:
            spanned = self.num_concepts - 1 if self.exclusive else self.num_concepts
            self.eraser_rank = max(1, min(spanned, self.state_size // 8))
        if not 0 < self.eraser_rank < self.state_size:
            raise ValueError(f"`eraser_rank` must lie between 1 and {self.state_size - 1}, got {self.eraser_rank}.")


def _refuse_repeats(kind: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Each {kind} needs a name of its own, but {repeated[0]!r} is listed more than once.")

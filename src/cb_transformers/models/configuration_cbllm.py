"""The configs of the two CB-LLM models."""

from typing import Any

from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from .classifier_pipelines import register_text_pipeline
from .configuration_concepts import ClassifierConfig, ConceptConfig


class CBLLMConfig(ConceptConfig):
    """What the two models have in common.

    Args:
        text_config: The backbone's config.
        max_seq_length: The number of tokens to which training cut its texts.
    """

    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="gpt2")}

    text_config: Any = None
    max_seq_length: int | None = None


class CBLLMSequenceClassificationConfig(CBLLMConfig, ClassifierConfig):
    """The text classifier's config.

    Args:
        max_windows: Above 1, a text longer than `max_seq_length` is read in windows of that length, and is cut only
            after this many.
        window_frame: How many special tokens open and close a text, and so each window. Training fills it in.
        text_columns: The columns of a table that the command line trained on, and reads again to predict.
    """

    model_type = "cbllm_sequence_classification"

    max_windows: int = 1
    window_frame: list[int] | None = None
    text_columns: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.max_windows < 1:
            raise ValueError(f"`max_windows` must be at least 1, got {self.max_windows}.")

    def tokens_read(self, window: int) -> int:
        """The length at which a text is cut, if a window holds `window` tokens."""
        return window + (self.max_windows - 1) * (window - sum(self.window_frame or ()))


# Here, since `transformers.pipeline` loads the config, also as remote code, before it chooses its class.
register_text_pipeline(CBLLMSequenceClassificationConfig.model_type)


class CBLLMCausalLMConfig(CBLLMConfig):
    """The language model's config.

    Args:
        exclusive: Whether a text has exactly one of the concepts (a softmax) or any number of them (sigmoids).
        eraser_rank: The most directions that the eraser may remove. By default, as many as the concepts span, up
            to an eighth of the width.
        low_rank_size: The rank of the learned correction to the unsupervised part.
        context_size: The rank of the layer through which an intervention depends on the text so far, or 0 for none.
            `from_backbone` makes it 64 in the default recipe.
        trained_on_chats: Whether it last learned from replies, so that a prompt belongs in the chat template.
        lm_head_bias: Whether the pretrained head has a bias.
        tie_word_embeddings: Whether that head shares the input embeddings' weight.
    """

    model_type = "cbllm_causal_lm"

    exclusive: bool = True
    eraser_rank: int | None = None
    low_rank_size: int = 16
    context_size: int = 0
    trained_on_chats: bool = False
    lm_head_bias: bool = False
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        assert self.state_size is not None
        if self.exclusive and self.num_concepts == 1:
            raise ValueError("A single concept has no rival to exclude: add another, or pass `exclusive=False`.")
        if self.context_size < 0 or (self.context_size and self.recipe == "published"):
            raise ValueError(f"`context_size` must be 0 or, in the default recipe, more; got {self.context_size}.")
        if self.eraser_rank is None:
            spanned = self.num_concepts - 1 if self.exclusive else self.num_concepts
            self.eraser_rank = max(1, min(spanned, self.state_size // 8))
        if not 0 < self.eraser_rank < self.state_size:
            raise ValueError(f"`eraser_rank` must lie between 1 and {self.state_size - 1}, got {self.eraser_rank}.")

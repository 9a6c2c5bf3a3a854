"""The frozen recipe's fits: each concept's reader and pushes, from texts that have it and texts that do not."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from ..data.batches import Batches, Collator
from ..modeling.modeling_cbllm_causal_lm import supervised_positions
from ..pretrained import CBLLMForCausalLM
from ..pretrained.backbones import evaluating
from .statistics import fix_standardization

# Its `input_ids`, and `labels` where only a reply counts.
Row = dict[str, Any]

READING_TOKENS = 1024
PROBE_PENALTY, REPLY_LOG_ODDS = 10.0, 2.0
# With a lower one, a reader of few examples is sure of stray tokens, and `stop_on` ends harmless replies.
FEW_PENALTY = 100.0
# A state of this many times the median length is an attention sink's, and would swamp every mean.
OUTLIER_LENGTH = 4


class Text(NamedTuple):
    """
    Args:
        states: What the bottleneck reads, before the first token that counts and after each.
        prompt_states: What it reads at the other tokens.
        last_states: The head's input before each token that counts, if it was asked for.
    """

    states: Tensor
    prompt_states: Tensor
    last_states: Tensor | None


class ConceptFitter:
    """
    Args:
        few: Whether the texts are a description's few examples, in which the concept may take only some words.
    """

    def __init__(self, model: CBLLMForCausalLM, few: bool = False) -> None:
        self.model, self.few, self._last_read = model, few, dict[str, Text]()

    @torch.no_grad()
    def fit(self, concept: int, having: list[Row], lacking: list[Row]) -> list[Text]:
        """The pushes become the difference of the mean states. Return the texts that lack the concept.

        The model's first fit also fixes the standardization.
        """
        bottleneck, texts = self.model.bottleneck, self._read(having + lacking)
        sides = texts[: len(having)], texts[len(having) :]
        with_it, without = map(_usual_states, sides)
        if not bottleneck.fitted:
            fix_standardization(bottleneck, without.mean(0), without.var(0, correction=0))
        _fit_reader(bottleneck, concept, *sides, self.few)
        _fit_in_reply(bottleneck, concept, texts)

        difference = (with_it.mean(0) - without.mean(0)) / bottleneck.state_std
        bottleneck.push_bias[concept] = torch.stack([difference, -difference])
        return sides[1]

    def _read(self, rows: list[Row]) -> list[Text]:
        """The rows that lack one concept mostly lack the next, so the last call's are kept."""
        keys = [repr((row["input_ids"], row.get("labels"))) for row in rows]
        self._last_read = read = {key: self._last_read[key] for key in keys if key in self._last_read}
        new = {key: row for key, row in zip(keys, rows, strict=True) if key not in read}
        read.update(zip(new, _read_texts(self.model, list(new.values()), self.few), strict=True))
        return [read[key] for key in keys]


def _read_texts(model: CBLLMForCausalLM, rows: list[Row], with_last_states: bool) -> list[Text]:
    batches, texts = Batches(rows, Collator(0, token_labels=True), most_tokens=READING_TOKENS), {}
    with evaluating(model):
        for indices, batch in zip(batches.indices, batches.on(model.device, "Reading"), strict=True):
            out = model.model(batch["input_ids"], batch["attention_mask"], use_cache=False)
            states, last = out.backbone_state.to(model.bottleneck.state_mean), out.last_hidden_state
            if not states.isfinite().all():
                raise ValueError("The backbone's states are not finite, so no concept can be fitted on them.")
            for place, before in enumerate(supervised_positions(states, batch["attention_mask"], batch["labels"])):
                around = before | before.roll(1)
                prompt = states[place, batch["attention_mask"][place].to(around) & ~around]
                last_states = last[place, before.to(last.device)] if with_last_states else None
                texts[indices[place]] = Text(states[place, around], prompt, last_states)
    return [texts[index] for index in range(len(rows))]


def _usual_states(texts: list[Text]) -> Tensor:
    states = torch.cat([text.states for text in texts])
    lengths = states.norm(dim=1)
    return states[lengths <= OUTLIER_LENGTH * lengths.median()]


def _fit_reader(bottleneck: Any, concept: int, having: list[Text], lacking: list[Text], few: bool) -> None:
    """No text has the concept before its first token. Its next ones may not show it yet, so they count less."""
    states = torch.cat([text.states for text in (*having, *lacking)])

    def fit(worth: list[Tensor]) -> None:
        padded = F.pad(joined := torch.cat(worth), (0, len(states) - len(joined)))
        _fit_probe(bottleneck, bottleneck.reader, concept, states, padded, FEW_PENALTY if few else PROBE_PENALTY)

    fit([torch.arange(len(text.states)) for text in having])
    if few:  # again, on the tokens where it has just found the concept
        logits = [bottleneck.reader(bottleneck.standardize(text.states[1:]))[:, concept].cpu() for text in having]
        fit([F.pad(each.softmax(0), (1, 0)) for each in logits])
        bottleneck.focus[concept] = 1


def _fit_in_reply(bottleneck: Any, concept: int, texts: list[Text]) -> None:
    """In doubt it is to push, so replies count more."""
    replies, prompts = torch.cat([text.states for text in texts]), torch.cat([text.prompt_states for text in texts])
    if len(prompts):
        is_reply = torch.arange(len(replies) + len(prompts)) < len(replies)
        _fit_probe(bottleneck, bottleneck.in_reply, concept, torch.cat([replies, prompts]), is_reply, PROBE_PENALTY)
        bottleneck.in_reply.bias[concept] += REPLY_LOG_ODDS


def _fit_probe(bottleneck: Any, probe: nn.Linear, concept: int, states: Tensor, worth: Tensor, penalty: float) -> None:
    """The states that have some `worth` are to be told from those that have none, which count as much in all."""
    weights = torch.where(worth > 0, worth / worth.sum(), 1 / (worth == 0).sum()) * len(states) / 2
    fitted = LogisticRegression(C=1 / penalty, max_iter=300)
    fitted.fit(bottleneck.standardize(states).cpu().numpy(), (worth > 0).numpy(), weights.numpy())
    probe.weight[concept].copy_(torch.from_numpy(fitted.coef_[0]))
    probe.bias[concept] = float(fitted.intercept_[0])

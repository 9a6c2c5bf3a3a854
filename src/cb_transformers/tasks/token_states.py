"""A text backbone's states for rows of tokens. While the backbone is fixed, a row need not pass through it twice."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.batches import Batches
from ..data.rows import token_inputs

# What the states that are kept may take, in numbers of four bytes.
MOST_KEPT = 2**27


class TokenStates:
    def __init__(self, model: Any) -> None:
        self.model, self.room, self._kept = model, 0, dict[tuple[int, ...], tuple[Tensor, Tensor]]()

    def keep(self) -> None:
        """From now on, so the backbone must not change any more."""
        self.room = MOST_KEPT

    def of(self, batches: Batches) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, the states and their mask, as the model's `encode` gives them."""
        for batch in batches.on(self.model.device, "Reading"):
            if not (self.room > 0 or self._kept):
                yield self.model.encode(**token_inputs(batch))[:2]
                continue
            lengths = batch["attention_mask"].sum(1).tolist()
            keys = [tuple(ids[:length]) for ids, length in zip(batch["input_ids"].tolist(), lengths, strict=True)]
            if all(key in self._kept for key in keys):
                states, mask = zip(*(self._kept[key] for key in keys), strict=True)
                yield pad_sequence(list(states), batch_first=True), pad_sequence(list(mask), batch_first=True)
                continue
            encoded = self.model.encode(**token_inputs(batch))[:2]
            if self.room > 0:
                self.room -= encoded[0].numel()
                for key, *own in zip(keys, *encoded, strict=True):
                    self._kept.setdefault(key, (own[0][: len(key)], own[1][: len(key)]))
            yield encoded

"""The three ways to guess a row's next tokens. All of them work on the device alone.

A row of length L has its newest token at position L, not yet fed. Drafts go to the positions after it in the
row's own token table, where the model then reads them as it would any token.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.cache.manager import Cache
from arc.cache.transfer import upload
from arc.kernels.sampling.lookup import look_up
from arc.models.causal_lm import CausalLM
from arc.runner.rows import Rows


class Drafter(ABC):
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    @abstractmethod
    def propose(self, rows: Tensor, depth: int) -> None:
        """Writes `depth` drafts for each of these rows. Any valid ids will do: bad ones only cost time."""

    def follow(self, batch: Batch, hidden: Tensor) -> None:  # noqa: B027
        """Sees each pass of the model."""


class PromptLookup(Drafter):
    def propose(self, rows: Tensor, depth: int) -> None:
        tables = self.rows
        tables.tokens[rows[:, None], tables.span(rows, 1, depth)] = look_up(
            tables.tokens, rows, tables.lengths, depth
        )


class CachedDrafter(Drafter):
    """A network with streams of its own, in the same pages as the model's.

    It runs before the model does, so its cache lacks some of the tokens that the last step accepted. How
    many is known only on the device: its first pass therefore feeds the `lookback` newest positions again.
    """

    lead = 0  # its entry for position p is computed from the token at p + lead

    def __init__(self, rows: Rows, cache: Cache, lookback: int) -> None:
        super().__init__(rows)
        self.cache, self.lookback = cache, lookback

    @abstractmethod
    def _run(self, tokens: Tensor, batch: Batch, hidden: Tensor | None) -> Tensor:
        """`hidden` is its own output for the position before, if it has just drafted from that."""

    @abstractmethod
    def _logits(self, hidden: Tensor) -> Tensor: ...

    def propose(self, rows: Tensor, depth: int) -> None:
        tables, lengths = self.rows, self.rows.lengths[rows]
        first, count, hidden = -self.lookback, self.lookback + 1 - self.lead, None
        for draft in range(1, depth + 1):
            batch = Batch(self.cache, tables.decodes(rows, first, count), None, drafter=True)
            hidden = self._run(self._tokens(batch), batch, hidden)[count - 1 :: count].contiguous()
            if draft == 1:
                self.cache.settle(rows, lengths - self.lookback, lengths, drafter=True)
            # The draw uses the noise that the model's will, so similar distributions give the same token.
            # A row that decoded without the drafter has gaps in its cache, which may hold NaNs.
            positions = lengths + draft
            tables.tokens[rows, positions] = tables.draw(self._logits(hidden).nan_to_num(), rows, positions)
            first, count = draft - self.lead, 1

    def _tokens(self, batch: Batch) -> Tensor:
        return self.rows.tokens[batch.rows, batch.positions + 1 if self.lead else batch.positions]


class DraftModel(CachedDrafter):
    def __init__(self, rows: Rows, cache: Cache, lookback: int, model: CausalLM) -> None:
        super().__init__(rows, cache, lookback)
        self.model = model

    def follow(self, batch: Batch, hidden: Tensor) -> None:
        if batch.prefills:
            batch = Batch(self.cache, None, batch.prefills, drafter=True)
            self.model(self._tokens(batch), batch)

    def _run(self, tokens: Tensor, batch: Batch, hidden: Tensor | None) -> Tensor:
        return self.model(tokens, batch)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)


class MtpBlock(CachedDrafter):
    """The model's own block: its hidden state at p and the token at p + 1 predict the one at p + 2."""

    lead = 1

    def __init__(self, rows: Rows, cache: Cache, lookback: int, block: torch.nn.Module) -> None:
        super().__init__(rows, cache, lookback)
        self.block = block
        self.ring = 2 * lookback  # the positions that are fed again, and the rejected ones after them
        self.states: Tensor | None = None  # the model's, at [row, position % ring]; sized by the first pass

    def follow(self, batch: Batch, hidden: Tensor) -> None:
        if self.states is None:
            self.states = hidden.new_zeros(len(self.rows.lengths), self.ring, hidden.shape[1])
        kept: Tensor | slice = slice(None)
        if prefills := batch.prefills:
            end = decoding = len(hidden) - len(prefills.rows)
            ranges = [np.arange(decoding)]
            for chunk in prefills.chunks:  # a long one would lap the ring
                end += chunk.end - chunk.start
                ranges.append(np.arange(end - min(self.ring, chunk.end - chunk.start), end))
            kept = upload(np.concatenate(ranges), hidden.device)
            # A prompt's last position gets a wrong next token here; `propose` feeds it again.
            own = Batch(self.cache, None, prefills, drafter=True)
            self.block(self._tokens(own), hidden[decoding:], own)
        self.states[batch.rows[kept], batch.positions[kept] % self.ring] = hidden[kept]

    def _run(self, tokens: Tensor, batch: Batch, hidden: Tensor | None) -> Tensor:
        assert self.states is not None
        return self.block(
            tokens, self.states[batch.rows, batch.positions % self.ring] if hidden is None else hidden, batch
        )

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.block.logits(hidden)  # type: ignore[operator]

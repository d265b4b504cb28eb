"""What the drafters have in common that run a network once for each draft."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from arc.speculative.drafter import Drafter
from arc.system.lazy import import_on_use

if TYPE_CHECKING:
    from torch import Tensor

    from arc.cache.batch import Batch

import_on_use(__name__)


class AutoregressiveDrafter(Drafter):
    """A network with streams of its own, in the same pages as the model's.

    It runs before the model does, so its cache lacks some of the tokens that the last step accepted. How
    many is known only on the device: its first pass therefore feeds the `lookback` newest positions again.
    """

    network: Any  # whose `logits` reads what `run` gives

    def networks(self) -> list[Any]:
        return [self.network]

    @abstractmethod
    def run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Makes one pass. `hidden` is its output for the position before, if it has just drafted from it."""

    def propose(self, rows: Tensor, depth: int) -> None:
        lengths, count = self.rows.lengths[rows], self.lookback + 1 - self.lookahead
        hidden = self._feed(rows, -self.lookback, count, None)
        # The positions that it lacked may have filled a page.
        generated = self.rows.last_prompt[rows] + 1 - self.lookback
        self.cache.commit(rows, generated.maximum(lengths - self.cache.rollback), lengths, drafter=True)
        for draft in range(1, depth + 1):
            positions = lengths + draft
            # The draw uses the noise that the model's will, so similar distributions give the same token.
            self.rows.write(rows, positions, self.rows.draw(self.network.logits(hidden), rows, positions))
            if draft < depth:
                hidden = self._feed(rows, draft - self.lookahead, 1, hidden)

    def _feed(self, rows: Tensor, first: int, count: int, hidden: Tensor | None) -> Tensor:
        """Runs `count` positions of each row, from its length plus `first`. Returns the last one's output."""
        batch = Batch(self.cache, self.rows.decodes(rows, first, count), None, drafter=True)
        return self.run(batch, hidden)[count - 1 :: count].contiguous()

    def tokens(self, batch: Batch) -> Tensor:
        """The token ids that a pass feeds."""
        positions = batch.positions + self.lookahead if self.lookahead else batch.positions
        return self.rows.tokens[batch.rows, positions]

"""Rows that wait for their group to close, in a buffer per request: position p lies at p % width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from arc.cache.stores.vectors import BLANK, DISCARD
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Writes
from arc.kernels.put_rows import put_rows
from arc.types.footprint import Footprint
from arc.types.stream import Ring


class RingPlan(NamedTuple):
    # These three are [closing tokens, span].
    fed: Tensor  # whether this step feeds the position
    step_index: Tensor  # if so, its place in the step
    read_slots: Tensor  # if not, its place in the buffer
    write_slots: Tensor
    tail_slots: Tensor


class RingStore:
    """A page keeps the tail of rows that the group after it reads, so that a prefix hit can resume there."""

    def __init__(self, ring: Ring, dim: int, layers: int, footprint: Footprint, table: Tensor) -> None:
        self.ring, self.table = ring, table[:, footprint.head_pages :]
        self.page_size, self.tail = footprint.page_size, ring.needed(0)
        self.rollback = min(footprint.rollback, ring.margin)  # any more is a drafter's, which has no rings
        self.rows, self.width = len(table) - 1, ring.width  # the table's last row is padding
        self.buffer = table.new_zeros(layers, self.rows * self.width + 2, dim, dtype=torch.float32)

    @property
    def bytes(self) -> int:
        return self.pages.nbytes + self.buffer.nbytes

    def allocate(self, pages: int) -> None:
        layers, _, dim = self.buffer.shape
        self.pages: Tensor = self.buffer.new_zeros(layers, pages * self.tail + 2, dim)

    def resume(self, rows: Tensor, lengths: Tensor) -> None:
        if self.tail:
            rows, positions = rows[:, None], lengths[:, None] + self._range(-self.tail, 0)
            tails = self.pages[:, self._tail_slots(rows, positions, BLANK)]
            self.buffer[:, self._slots(rows, positions, DISCARD)] = tails

    def resize(self, bounds: Sequence[tuple[int, int]], lengths: Tensor) -> bool:
        """Takes the least width that serves every length within these inclusive bounds; True if it is new.

        `lengths` are the rows' true ones, whose last positions move to the new buffer.
        """
        period = self.ring.period
        fullest = (min(high, low - low % period + period - 1) for low, high in bounds)
        width = max(1, max(map(self.ring.needed, fullest), default=0) + self.rollback)
        if width == self.width:
            return False
        last = lengths[: self.rows, None] - 1
        positions = last - (last - self._range(0, width)) % width
        sources = self._slots(self._range(0, self.rows)[:, None], positions, BLANK).flatten()
        self.buffer, self.width = self.buffer[:, torch.cat([sources, self._range(BLANK, 0)])], width
        return True

    def plan(self, tokens: Tokens) -> RingPlan:
        (starts, ends), closing = tokens.extents(len(self.table)), tokens.closing(self.ring.period)
        back = self._range(1 - self.ring.span, 1)
        positions = closing.positions[:, None] + back
        # A long chunk laps the buffer, so only its last tokens are written there.
        kept = tokens.positions.masked_fill(tokens.positions < ends - self.width, -1)
        return RingPlan(
            (positions >= starts[closing.places, None]) & (positions >= 0),
            (closing.places[:, None] + back).clamp_min_(0),
            self._slots(closing.rows[:, None], positions, BLANK),
            self._slots(tokens.rows, kept, DISCARD),
            self._tail_slots(tokens.rows, tokens.positions, DISCARD),
        )

    def _slots(self, rows: Tensor, positions: Tensor, absent: int) -> Tensor:
        return (rows * self.width + positions % self.width).masked_fill_(positions < 0, absent)

    def _tail_slots(self, rows: Tensor, positions: Tensor, absent: int) -> Tensor:
        pages = self.table[rows, positions.clamp_min(0) // self.page_size].long()
        offsets = positions % self.page_size - (self.page_size - self.tail)
        return (pages * self.tail + offsets).masked_fill_((positions < 0) | (offsets < 0), absent)

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.table.device)


@dataclass(frozen=True)
class RingLayer:
    """One layer's ring during one step."""

    store: RingStore
    layer: int
    tokens: Tokens

    @property
    def plan(self) -> RingPlan:
        return self.tokens.once(self.store, lambda: self.store.plan(self.tokens))

    @property
    def buffer(self) -> Tensor:
        return self.store.buffer[self.layer]

    def spans(self, rows: Tensor) -> Tensor:
        """Given a row per token, the last `span` rows at each of `tokens.closing(period)`.

        They are [closing tokens, span, dim], oldest first, and zeros before position 0.
        """
        plan = self.plan
        return torch.where(plan.fed[..., None], rows[plan.step_index], self.buffer[plan.read_slots])

    def write(self, rows: Tensor) -> None:
        """Remembers a row per token. It may overwrite what this step's spans read, so it comes after them."""
        tails = Writes(self.store.pages[self.layer], self.plan.tail_slots) if self.store.tail else None
        put_rows(rows, Writes(self.buffer, self.plan.write_slots), tails)

"""Entries that wait for their block to close, in a ring per request: position p lies at p % its width."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from arc.cache.stores.base import CacheSettings, Shared, Store
from arc.system.lazy import import_on_use
from arc.types.layouts import BLANK, DISCARD
from arc.types.step import Step
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.cache.tokens import Tokens
    from arc.kernels.attention.heads import Writes
    from arc.kernels.plan_slots import Paging, RingPlan, RingTokens, paged_slots, plan_ring, ring_slots
    from arc.kernels.put_entries import put_entries

import_on_use(__name__)


class RingStore(Store):
    """Holds float32 entries. A page keeps the tail that the next block reads, so a prefix hit can resume."""

    row_state: Tensor

    def __init__(self, stream: Stream, layers: list[int], settings: CacheSettings) -> None:
        super().__init__(stream, layers, settings)
        assert stream.ring
        self.ring, self.ring_slots, self.page_slots = stream.ring, stream.ring.width, stream.ring.needed(0)
        self.rollback = min(settings.rollback, self.ring.margin)  # more is a drafter's, which has no rings
        self.needs_length_bounds = not self.ring.pinned

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.ring is not None

    @property
    def page_bytes(self) -> int:
        return self.page_slots * 4 * self.stream.head_dim

    @property
    def row_bytes(self) -> int:
        copies = 1 if self.ring.pinned else 2  # while it is resized, the old ring and the new one both exist
        return copies * self.ring.width * 4 * self.stream.head_dim

    def open(self, shared: Shared) -> None:
        self.table, self.rows = shared.table[:, shared.head_pages :], len(shared.table) - 1
        self.tails = Paging(self.table, self.page_size, 1, self.page_slots)
        self.row_state = self._zeros(self.rows * self.ring_slots)

    def allocate(self, pages: int) -> None:
        self.pages = self._zeros(pages * self.page_slots)

    def _zeros(self, slots: int) -> Tensor:
        """So many slots, and then `BLANK` and `DISCARD`."""
        return self.table.new_zeros(len(self.layers), slots + 2, self.stream.head_dim, dtype=torch.float32)

    def resume(self, rows: Tensor, lengths: Tensor) -> None:
        if self.page_slots:
            rows, positions = rows[:, None], lengths[:, None] + self._range(-self.page_slots, 0)
            tails = self.pages[:, paged_slots(rows, positions, self.tails, BLANK)]
            self.row_state[:, ring_slots(rows, positions, self.ring_slots, DISCARD)] = tails

    def begin_step(self, step: Step, lengths: Tensor) -> None:
        """Takes the least width that serves every length within the step's bounds."""
        if self.ring.pinned:
            return
        period = self.ring.period
        fullest = (min(high, low - low % period + period - 1) for low, high in step.length_bounds)
        width = max(1, max(map(self.ring.needed, fullest), default=0) + self.rollback)
        if width != self.ring_slots:
            last = lengths[: self.rows, None] - 1
            positions = last - (last - self._range(0, width)) % width
            sources = ring_slots(
                self._range(0, self.rows)[:, None], positions, self.ring_slots, BLANK
            ).flatten()
            self.row_state = self.row_state[:, torch.cat([sources, self._range(BLANK, 0)])]
            self.ring_slots = width
            step.counts["ring_resizes"] += 1

    def plan(self, tokens: Tokens) -> tuple[RingPlan, Tensor | None]:
        """Where the step reads and writes the rings, and where it writes any tails."""
        fed = RingTokens(tokens.rows, tokens.positions, *tokens.extents(len(self.table)))
        closing = tokens.closing(self.ring.period)
        plan = plan_ring(fed, closing.places, closing.positions, self.ring.span, self.ring_slots)
        return plan, paged_slots(tokens.rows, tokens.positions, self.tails) if self.page_slots else None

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
        return self._plans()[0]

    def _plans(self) -> tuple[RingPlan, Tensor | None]:
        return self.tokens.once(self.store, lambda: self.store.plan(self.tokens))

    @property
    def buffer(self) -> Tensor:
        return self.store.row_state[self.layer]

    def spans(self, entries: Tensor) -> Tensor:
        """Given an entry per token, the last `span` entries at each of `tokens.closing(period)`.

        They are [closing tokens, span, dim], oldest first, and zeros before position 0.
        """
        plan = self.plan
        return torch.where(plan.fed[..., None], entries[plan.step_index], self.buffer[plan.read_slots])

    def write(self, entries: Tensor) -> None:
        """Caches an entry per token. That may overwrite what this step's spans read, so call it after."""
        plan, tail_slots = self._plans()
        tails = None if tail_slots is None else Writes(self.store.pages[self.layer], tail_slots)
        put_entries(entries, Writes(self.buffer, plan.write_slots), tails)

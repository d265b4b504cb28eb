"""TurboQuant: packed pages, an exact head page for the sinks, and an exact ring per row.

A page is packed once, by the step that fills it. A query reads its own page and the one before from
the ring and all older ones packed, so what it sees depends on its position alone.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arc.cache.stores.base import Chunk, Decodes, Prefills, Store
from arc.cache.transfer import upload
from arc.kernels.attention import decode_packed
from arc.kernels.attention.decode_packed import PackedLayer
from arc.kernels.attention.decode_plan import Reads, Splits, plan_splits
from arc.kernels.attention.heads import Heads, Writes, finish_heads
from arc.kernels.attention.prefill import Contexts, prefill_attention
from arc.kernels.attention.slots import copy_slots
from arc.kernels.kv_quant.pages import PageJobs, pack_pages, unpack_pages
from arc.types.footprint import Footprint
from arc.types.stream import Stream


class DecodePlan(NamedTuple):
    slots: Tensor
    reads: Reads
    splits: Splits


class PrefillPlan(NamedTuple):
    old: PageJobs
    recent_slots: Tensor
    recent_scratch_slots: Tensor
    slots: Tensor
    scratch_slots: Tensor
    contexts: Contexts
    filled: PageJobs


class TurboQuantStore(Store[DecodePlan, PrefillPlan]):
    def __init__(
        self, stream: Stream, footprint: Footprint, balances: Tensor, table: Tensor, scratch: Tensor
    ) -> None:
        """`balances` [layers, kv_heads, dim] multiplies the keys and divides the queries."""
        super().__init__(stream, len(balances), footprint.page_size, table, scratch)
        self.layout, self.ring = footprint.layout(stream), footprint.ring_tokens
        # The table's last row is for padding, which reads and writes nothing.
        self.rings = self.scratch.new_empty(
            self.layers, (len(table) - 1) * self.ring, *self.scratch.shape[1:]
        )
        gains = torch.stack([balances, torch.ones_like(balances)], 2)
        # Drawn for all the model's heads, so that a head is rotated alike however the ranks share them.
        heads, generator = stream.kv_heads * stream.kv_ranks.count, torch.Generator().manual_seed(0)
        signs = torch.randint(2, (self.layers, heads, *gains.shape[2:]), generator=generator) * 2 - 1
        self.gains = gains * signs[:, stream.kv_ranks.span(heads)].to(self.device)

    @property
    def bytes(self) -> int:
        return self.pages.nbytes + self.rings.nbytes + self.gains.nbytes

    def allocate(self, pages: int) -> None:
        self.pages = self.rings.new_empty(
            self.layers, pages, self.stream.kv_heads, self.layout.size, dtype=torch.uint8
        )

    def plan_decode(self, decodes: Decodes) -> DecodePlan:
        rows, positions, resumed = decodes
        slots = torch.add(positions % self.ring, rows[:, None], alpha=self.ring).masked_fill_(
            positions < 0, -1
        )
        ends = torch.maximum(positions - positions % self.page_size - self.page_size, resumed[:, None])
        reads = self.reads(decodes, ends)
        splits = plan_splits(reads, self.page_size, decode_packed.PROGRAMS // self.stream.kv_heads)
        return DecodePlan(slots.flatten(), reads, splits)

    def decode(self, layer: int, heads: Heads, plan: DecodePlan, scale: float) -> Tensor:
        packed = PackedLayer(
            self.pages[layer], self.rings[layer], self.gains[layer], self.table, self.ring, self.layout
        )
        queries = finish_heads(heads, Writes(packed.rings, plan.slots), gains=packed.gains)
        return decode_packed.packed_attention(queries, packed, plan.reads, plan.splits, scale)

    def settle(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        boundary = after - after % self.page_size
        firsts = (boundary - self.page_size).masked_fill_(boundary <= before, -1)
        filled = PageJobs(rows, firsts, rows * self.ring, self.ring)
        pack_pages(self.pages, self.rings, self.gains, self.table, filled, self.layout)

    def plan_prefill(self, prefills: Prefills) -> PrefillPlan:
        chunks, size = prefills.chunks, self.page_size
        exact = [max((chunk.start // size - 1) * size, chunk.resumed) for chunk in chunks]
        recent = Prefills.of(zip(chunks, exact, (chunk.start for chunk in chunks), strict=True), self.device)
        # A long chunk laps the ring, so only its last tokens are written there.
        lapped = np.concatenate([np.arange(c.start, c.end) < c.end - self.ring for c in chunks])
        return PrefillPlan(
            self._jobs([(c, self.first_seen(c.start), end) for c, end in zip(chunks, exact, strict=True)]),
            self._slots(recent),
            recent.scratch_slots,
            self._slots(prefills).masked_fill_(upload(lapped, self.device, np.bool_), -1),
            prefills.scratch_slots,
            self.contexts(chunks),
            self._jobs([(chunk, chunk.start, chunk.end) for chunk in chunks]),
        )

    def prefill(self, layer: int, heads: Heads, plan: PrefillPlan, scale: float) -> Tensor:
        pages, rings, gains = self.pages[layer], self.rings[layer], self.gains[layer]
        if len(plan.old.rows):
            unpack_pages(pages, self.scratch, gains, self.table, plan.old, self.layout)
        if len(plan.recent_slots):
            copy_slots(rings, plan.recent_slots, self.scratch, plan.recent_scratch_slots)
        queries = finish_heads(
            heads, Writes(rings, plan.slots), Writes(self.scratch, plan.scratch_slots)
        ).exact
        if len(plan.filled.rows):
            pack_pages(pages[None], self.scratch[None], gains[None], self.table, plan.filled, self.layout)
        return prefill_attention(queries, self.scratch, plan.contexts, scale)

    def _slots(self, tokens: Prefills) -> Tensor:
        return tokens.rows * self.ring + tokens.positions % self.ring

    def _jobs(self, spans: list[tuple[Chunk, int, int]]) -> PageJobs:
        """The pages that end within each (chunk, start, end), in scratch."""
        size = self.page_size
        jobs = [
            (c.row, page * size, c.base)
            for c, start, end in spans
            for page in range(start // size, end // size)
        ]
        rows, firsts, bases = upload(np.reshape(jobs, (-1, 3)).T, self.device)
        return PageJobs(rows, firsts, bases, len(self.scratch))

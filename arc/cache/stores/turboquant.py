"""TurboQuant: packed pages, an exact head page for the sinks, and an exact ring per row.

A page is packed once, by the step that fills it. A query reads its own page and the one before from
the ring and all older ones packed, so what it sees depends on its position alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from arc.cache.stores.base import CacheSettings, Shared
from arc.cache.stores.heads import HeadStore
from arc.system.lazy import import_on_use
from arc.types.layouts import PageLayout
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

    from arc.cache.inputs import Chunk, Decodes, Prefills
    from arc.cache.transfer import upload
    from arc.kernels.attention import decode_packed
    from arc.kernels.attention.decode_packed import PackedLayer
    from arc.kernels.attention.decode_plan import Reads, Splits, plan_splits
    from arc.kernels.attention.heads import Heads, Writes, finish_heads
    from arc.kernels.attention.prefill import Contexts, prefill_attention
    from arc.kernels.attention.slots import copy_slots
    from arc.kernels.kv_quant.pages import PageJobs, pack_pages, unpack_pages

import_on_use(__name__)


PAGE_SIZES = (32, 64)
HEAD_DIMS = (64, 128, 256)
MAX_QUERY_GROUP = 16


class DecodePlan(NamedTuple):
    slots: Tensor
    reads: Reads
    splits: Splits


class PrefillPlan(NamedTuple):
    old: PageJobs  # the history that is unpacked; then the recent one, which is copied from the ring
    recent_slots: Tensor
    recent_scratch_slots: Tensor
    slots: Tensor
    scratch_slots: Tensor
    contexts: Contexts
    filled: PageJobs  # the pages that the chunks complete


class TurboQuantStore(HeadStore):
    cache_types = (
        CacheType("turboquant", "4-bit keys, 3-bit values", 4, 3),
        CacheType("turboquant-4", "4-bit keys, 4-bit values", 4, 4),
        CacheType("turboquant-3", "3-bit keys, 3-bit values", 3, 3),
        CacheType("turboquant-aggressive", "3-bit keys, 2-bit values", 3, 2),
    )
    head_pages = 1  # for the exact sinks
    replayed_pages = 1  # which refills the ring
    prefill_differs = True

    def __init__(self, stream: Stream, layers: list[int], settings: CacheSettings) -> None:
        super().__init__(stream, layers, settings)
        bits = settings.cache_type
        self.layout = PageLayout.of(self.page_size, stream.head_dim, bits.key_bits, bits.value_bits)
        self.page_slots = 1
        self.ring_slots = 2 * self.page_size + settings.rollback  # a row's page, the one before, and drafts

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.row == "heads" and cache_type in TurboQuantStore.cache_types

    def obstacle(self) -> str | None:
        if self.stream.head_dim not in HEAD_DIMS:
            return f"TurboQuant needs a head size in {HEAD_DIMS}, and this model's is {self.stream.head_dim}"
        if (group := self.stream.query_heads // self.stream.kv_heads) > MAX_QUERY_GROUP:
            return f"TurboQuant serves at most {MAX_QUERY_GROUP} query heads per KV head, not {group}"
        if self.page_size not in PAGE_SIZES:
            return f"TurboQuant needs a --pa-block-size in {PAGE_SIZES}, not {self.page_size}"
        return None

    @property
    def page_bytes(self) -> int:
        return self.stream.kv_heads * self.layout.size

    @property
    def row_bytes(self) -> int:
        return self.ring_slots * self.stream.values_per_token * self.settings.itemsize

    def open(self, shared: Shared) -> None:
        super().open(shared)
        layers, slots = len(self.layers), (len(self.table) - 1) * self.ring_slots  # padding has no ring
        self.rings = self.row_state = self.scratch.new_empty(layers, slots, *self.scratch.shape[1:])
        # A balance [kv_heads, dim] multiplies the keys and divides the queries.
        balances = torch.stack([shared.key_balance(layer) for layer in self.layers])
        gains = torch.stack([balances, torch.ones_like(balances)], 2)
        # Drawn for all the model's heads, so that a head is rotated alike however the ranks share them.
        ranks, generator = self.stream.kv_ranks, torch.Generator().manual_seed(0)
        heads = self.stream.kv_heads * ranks.count
        signs = torch.randint(2, (layers, heads, *gains.shape[2:]), generator=generator) * 2 - 1
        self.gains = gains * signs[:, ranks.span(heads)].to(self.device)

    @property
    def bytes(self) -> int:
        return super().bytes + self.gains.nbytes

    def allocate(self, pages: int) -> None:
        shape = (len(self.layers), pages, self.stream.kv_heads, self.layout.size)
        self.pages = self.rings.new_empty(shape, dtype=torch.uint8)

    def plan_decode(self, decodes: Decodes) -> DecodePlan:
        rows, positions, resumed = decodes
        slots = torch.add(positions % self.ring_slots, rows[:, None], alpha=self.ring_slots)
        slots.masked_fill_(positions < 0, -1)
        ends = torch.maximum(positions - positions % self.page_size - self.page_size, resumed[:, None])
        reads = self.reads(decodes, ends)
        splits = plan_splits(reads, self.page_size, decode_packed.PROGRAMS // self.stream.kv_heads)
        return DecodePlan(slots.flatten(), reads, splits)

    def decode(self, layer: int, heads: Heads, plan: DecodePlan, scale: float) -> Tensor:
        packed = PackedLayer(
            self.pages[layer], self.rings[layer], self.gains[layer], self.table, self.ring_slots, self.layout
        )
        queries = finish_heads(heads, Writes(packed.rings, plan.slots), gains=packed.gains)
        return decode_packed.packed_attention(queries, packed, plan.reads, plan.splits, scale)

    def commit(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        """Packs the page that each row has just filled, if it has."""
        boundary = after - after % self.page_size
        firsts = (boundary - self.page_size).masked_fill_(boundary <= before, -1)
        filled = PageJobs(rows, firsts, rows * self.ring_slots, self.ring_slots)
        pack_pages(self.pages, self.rings, self.gains, self.table, filled, self.layout)

    def plan_prefill(self, prefills: Prefills) -> PrefillPlan:
        chunks, size = prefills.chunks, self.page_size
        exact = [max((chunk.start // size - 1) * size, chunk.resumed) for chunk in chunks]
        recent = Prefills.of(zip(chunks, exact, (chunk.start for chunk in chunks), strict=True), self.device)
        # A long chunk laps the ring, so only its last tokens are written there.
        lapped = np.concatenate([np.arange(c.start, c.end) < c.end - self.ring_slots for c in chunks])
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
        to_ring, to_scratch = Writes(rings, plan.slots), Writes(self.scratch, plan.scratch_slots)
        queries = finish_heads(heads, to_ring, to_scratch).exact
        if len(plan.filled.rows):
            pack_pages(pages[None], self.scratch[None], gains[None], self.table, plan.filled, self.layout)
        return prefill_attention(queries, self.scratch, plan.contexts, scale)

    def _slots(self, tokens: Prefills) -> Tensor:
        return tokens.rows * self.ring_slots + tokens.positions % self.ring_slots

    def _jobs(self, spans: list[tuple[Chunk, int, int]]) -> PageJobs:
        """Lists the pages that end within each (chunk, start, end), in scratch."""
        size = self.page_size
        jobs = [
            (c.row, page * size, c.base)
            for c, start, end in spans
            for page in range(start // size, end // size)
        ]
        rows, firsts, bases = upload(np.reshape(jobs, (-1, 3)).T, self.device)
        return PageJobs(rows, firsts, bases, len(self.scratch))

"""TurboQuant: packed pages, an exact head page for the sinks, and an exact ring per row.

A page is packed once, by the step that fills it. A query reads its own page and the one before exactly (see
`exact_start`) and all older ones packed, in a prompt too. So what it sees depends on its position alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from arc.cache.stores.base import CacheSettings, Shared
from arc.cache.stores.heads import HeadStore
from arc.system.lazy import import_on_use
from arc.types.layouts import EXACT_GRID, PageLayout
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.cache.inputs import Decodes, Prefills
    from arc.kernels.attention import decode_packed
    from arc.kernels.attention.decode_packed import PackedLayer
    from arc.kernels.attention.decode_plan import Reads, Splits, plan_splits
    from arc.kernels.attention.heads import Heads, Queries, Writes, finish_heads
    from arc.kernels.attention.prefill import prefill_attention
    from arc.kernels.attention.prefill_plan import Contexts, exact_start
    from arc.kernels.attention.slots import copy_slots
    from arc.kernels.kv_quant.pages import PageJobs, pack_pages, unpack_pages

import_on_use(__name__)


PAGE_SIZES = (32, 64)
HEAD_DIMS = (64, 128, 256, 512)
MAX_QUERY_GROUP = 16


class DecodePlan(NamedTuple):
    slots: Tensor
    reads: Reads
    splits: Splits


class PrefillPlan(NamedTuple):
    recent_slots: Tensor  # the exact tokens ahead of the chunks, in the rings
    recent_scratch_slots: Tensor
    slots: Tensor
    scratch_slots: Tensor
    filled: PageJobs  # the pages that the chunks complete
    unpacked: PageJobs
    contexts: Contexts


class TurboQuantStore(HeadStore):
    cache_types = (
        CacheType("turboquant", "4-bit keys, 3-bit values", 4, 3),
        CacheType("turboquant-4", "4-bit keys, 4-bit values", 4, 4),
        CacheType("turboquant-3", "3-bit keys, 3-bit values", 3, 3),
        CacheType("turboquant-aggressive", "3-bit keys, 2-bit values", 3, 2),
    )
    head_pages = 1  # for the exact sinks
    resume_multiple = EXACT_GRID
    exact_window = True

    def __init__(self, stream: Stream, layers: list[int], settings: CacheSettings) -> None:
        super().__init__(stream, layers, settings)
        bits = settings.cache_type
        self.layout = PageLayout.of(self.page_size, stream.head_dim, bits.key_bits, bits.value_bits)
        self.page_slots, self.tile = 1, self.page_size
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

    def extra_scratch(self, step_tokens: int, chunks: int) -> int:
        return step_tokens + chunks * self.page_size  # the tokens that are read both unpacked and exactly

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

    def decode_slots(self, decodes: Decodes) -> Tensor:
        return self._ring_slots(decodes.rows[:, None], decodes.positions).flatten()

    def plan_decode(self, decodes: Decodes) -> DecodePlan:
        positions = decodes.positions
        reads = self.reads(decodes, exact_start(positions, self.page_size, decodes.last_prompt[:, None]))
        return DecodePlan(self.decode_slots(decodes), reads, plan_splits(reads, self.cuts))

    def write_decoded(self, layer: int, heads: Heads, slots: Tensor) -> Queries:
        return finish_heads(heads, Writes(self.rings[layer], slots), gains=self.gains[layer])

    def decode(self, layer: int, heads: Heads, plan: DecodePlan, scale: float) -> Tensor:
        packed = PackedLayer(
            self.pages[layer], self.rings[layer], self.gains[layer], self.table, self.ring_slots, self.layout
        )
        queries = self.write_decoded(layer, heads, plan.slots)
        return decode_packed.packed_attention(queries, packed, plan.reads, plan.splits, scale)

    def commit(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        """Packs the page that each row has just filled, if it has."""
        boundary = after - after % self.page_size
        firsts = (boundary - self.page_size).masked_fill_(boundary <= before, -1)
        filled = PageJobs(rows, firsts, rows * self.ring_slots, self.ring_slots)
        pack_pages(self.pages, self.rings, self.gains, self.table, filled, self.layout)

    def plan_prefill(self, prefills: Prefills) -> PrefillPlan:
        """Gives each chunk a run of scratch: what its queries read unpacked, then what they read exactly."""
        starts, ends, bounds, page = prefills.starts, prefills.ends, prefills.bounds, self.page_size
        first_exact, last_exact = exact_start(starts, page), exact_start((ends - 1).clamp_min_(0), page)
        lengths = last_exact + ends - first_exact
        bases = lengths.cumsum(0) - lengths
        exact_bases = bases + last_exact - first_exact

        def in_scratch(owners: Tensor, positions: Tensor) -> Tensor:
            return (exact_bases[owners] + positions).masked_fill_(positions < 0, -1)

        def jobs(begins: Tensor, ends: Tensor, bases: Tensor, capacity: int) -> PageJobs:
            owners, pages = prefills.expand(begins // page, ends // page, capacity)
            return PageJobs(prefills.chunk_rows[owners], pages * page, bases[owners], len(self.scratch))

        owners, recent = prefills.expand(first_exact, starts, bounds.chunks * 2 * page)
        # A long chunk laps the ring, so only its last tokens are written there.
        lapped = prefills.positions < ends[prefills.owners] - self.ring_slots
        return PrefillPlan(
            recent_slots=self._ring_slots(prefills.chunk_rows[owners], recent),
            recent_scratch_slots=in_scratch(owners, recent),
            slots=self._ring_slots(prefills.rows, prefills.positions).masked_fill_(lapped, -1),
            scratch_slots=in_scratch(prefills.owners, prefills.positions),
            filled=jobs(starts, ends, exact_bases, bounds.tokens // page + bounds.chunks),
            unpacked=jobs(self.first_seen(starts), last_exact, bases, bounds.context // page + 1),
            contexts=self.contexts(prefills, bases, exact_bases, page),
        )

    def write_prefilled(self, layer: int, heads: Heads, plan: PrefillPlan) -> Queries:
        pages, rings, gains = self.pages[layer], self.rings[layer], self.gains[layer]
        copy_slots(rings, plan.recent_slots, self.scratch, plan.recent_scratch_slots)
        to_ring, to_scratch = Writes(rings, plan.slots), Writes(self.scratch, plan.scratch_slots)
        queries = finish_heads(heads, to_ring, to_scratch)
        pack_pages(pages[None], self.scratch[None], gains[None], self.table, plan.filled, self.layout)
        return queries

    def prefill(self, layer: int, heads: Heads, plan: PrefillPlan, scale: float) -> Tensor:
        queries = self.write_prefilled(layer, heads, plan).exact
        unpack_pages(
            self.pages[layer], self.scratch, self.gains[layer], self.table, plan.unpacked, self.layout
        )
        return prefill_attention(queries, self.scratch, plan.contexts, scale)

    def _ring_slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        slots = torch.add(positions % self.ring_slots, rows, alpha=self.ring_slots)
        return slots.masked_fill_(positions < 0, -1)

"""What the stores of keys and values per head have in common: they also compute attention."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from arc.cache.stores.base import Shared, Store
from arc.system.lazy import import_on_use

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.cache.inputs import Decodes, Prefills
    from arc.kernels.attention import decode_plan
    from arc.kernels.attention.decode_plan import Cuts, Reads
    from arc.kernels.attention.heads import Heads, Queries
    from arc.kernels.attention.prefill_plan import Contexts, prefill_tiling

import_on_use(__name__)

Launches = list[tuple[slice, Any]]  # runs of the flat list, each with its plan
# In one program: its columns, which are query heads, and those times their size. With more of the first,
# Hopper takes other instructions, which may give other bits; more of the second need too much shared memory.
MAX_COLUMNS, MAX_COLUMN_CHANNELS = 32, 4096


class HeadStore(Store):
    """Writes a layer's keys and values, and attends. A plan is made once a step, for all its layers."""

    tile: int  # the tokens that its decode kernel reads at once
    shortest_split = 256  # tokens; see `split_size`

    def open(self, shared: Shared) -> None:
        stream, self.table, self.device = self.stream, shared.table, shared.table.device
        scratch = shared.scratch.flatten()[: len(shared.scratch) * stream.values_per_token]
        self.scratch = scratch.view(-1, stream.kv_heads, 2, stream.head_dim)
        self.cuts = Cuts.of(self.tile, self.table.shape[1] * self.page_size, self.device, self.shortest_split)

    @abstractmethod
    def plan_decode(self, decodes: Decodes) -> Any: ...

    @abstractmethod
    def decode(self, layer: int, heads: Heads, plan: Any, scale: float) -> Tensor: ...

    @abstractmethod
    def plan_prefill(self, prefills: Prefills) -> Any: ...

    @abstractmethod
    def prefill(self, layer: int, heads: Heads, plan: Any, scale: float) -> Tensor: ...

    @abstractmethod
    def decode_slots(self, decodes: Decodes) -> Tensor:
        """Where each of these tokens is written."""

    @abstractmethod
    def write_decoded(self, layer: int, heads: Heads, slots: Tensor) -> Queries:
        """The first half of `decode`, which caches the keys and values."""

    @abstractmethod
    def write_prefilled(self, layer: int, heads: Heads, plan: Any) -> Queries:
        """The first half of `prefill`."""

    def plan_launches(self, decodes: Decodes) -> Launches:
        """Plans the decodes in as many launches as their number needs. No grouping changes a query's bits."""
        stream, fed = self.stream, decodes.positions.shape[1]
        most = (
            min(MAX_COLUMNS, MAX_COLUMN_CHANNELS // stream.head_dim) * stream.kv_heads // stream.query_heads
        )
        queries = max(count for count in range(1, max(1, most) + 1) if fed % count == 0)
        size = decode_plan.MAX_QUERIES // queries
        if not stream.causal:  # one launch must write all of a block, before any of it attends
            decodes = decodes._replace(block_ends=decodes.positions[:, -1] + 1)
            size -= size % (fed // queries)
        decodes, launches = decodes.regroup(queries), []
        for first in range(0, len(decodes.rows), size):
            part = decodes.part(slice(first, first + size))
            tokens = slice(first * queries, first * queries + part.positions.numel())
            launches.append((tokens, self.plan_decode(part)))
        return launches

    def decode_all(self, layer: int, heads: Heads, launches: Launches, scale: float) -> Tensor:
        outs = [self.decode(layer, heads.part(tokens), plan, scale) for tokens, plan in launches]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def first_seen(self, positions: Tensor) -> Tensor:
        """The oldest position that a query at each of these reads."""
        window = self.stream.window
        return (positions - (window - 1)).clamp_min(0) if window else torch.zeros_like(positions)

    def reads(self, decodes: Decodes, ends: Tensor) -> Reads:
        """The span of the pages that each decoding query reads."""
        return Reads(decodes.rows, decodes.newest_seen, self.first_seen(decodes.positions), ends)

    def contexts(self, prefills: Prefills, bases: Tensor, exact_bases: Tensor, page: int | None) -> Contexts:
        """Cuts the chunks' queries into tiles, whose contexts lie in scratch from these bases."""
        sizes, bounds = prefills.ends - prefills.starts, prefills.bounds
        group = self.stream.query_heads // self.stream.kv_heads
        block = prefill_tiling(self.stream.head_dim, group, self.scratch.dtype).queries
        capacity = bounds.tokens // block + bounds.chunks
        tiles = prefills.expand(torch.zeros_like(sizes), (sizes + (block - 1)) // block, capacity)
        spans = torch.stack([prefills.places, sizes, prefills.starts, bases, exact_bases], 1)
        return Contexts(spans, torch.stack(tiles, 1), self.stream.window, page, bounds.longest)

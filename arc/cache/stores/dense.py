"""Pages that hold each token as it comes: unquantised, or rounded to e4m3."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from arc.cache.stores.heads import HeadStore
from arc.system.lazy import import_on_use
from arc.types.layouts import DENSE_TILE
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.cache.inputs import Decodes, Prefills
    from arc.kernels.attention import decode_dense
    from arc.kernels.attention.decode_plan import Reads, Splits, plan_splits
    from arc.kernels.attention.heads import Heads, Queries, Writes, finish_heads
    from arc.kernels.attention.prefill import prefill_attention
    from arc.kernels.attention.prefill_plan import Contexts
    from arc.kernels.attention.slots import copy_slots

import_on_use(__name__)


class DecodePlan(NamedTuple):
    slots: Tensor
    reads: Reads
    splits: Splits


class PrefillPlan(NamedTuple):
    slots: Tensor
    context_slots: Tensor
    scratch_slots: Tensor
    contexts: Contexts


class DenseStore(HeadStore):
    cache_types = (CacheType("auto", "unquantised"),)
    tile = DENSE_TILE
    shortest_split = 128  # its tokens take longer to read than packed ones, so a split's own cost counts less

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.row == "heads" and cache_type in DenseStore.cache_types

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.stream.values_per_token * self.settings.itemsize

    def allocate(self, pages: int) -> None:
        self.pages = self._empty(len(self.layers), pages * self.page_size, *self.scratch.shape[1:])

    def decode_slots(self, decodes: Decodes) -> Tensor:
        return self._slots(decodes.rows[:, None], decodes.positions).flatten()

    def plan_decode(self, decodes: Decodes) -> DecodePlan:
        reads = self.reads(decodes, decodes.newest_seen + 1)
        return DecodePlan(self.decode_slots(decodes), reads, plan_splits(reads, self.cuts))

    def write_decoded(self, layer: int, heads: Heads, slots: Tensor) -> Queries:
        return finish_heads(heads, Writes(self.pages[layer], slots))

    def decode(self, layer: int, heads: Heads, plan: DecodePlan, scale: float) -> Tensor:
        queries = self.write_decoded(layer, heads, plan.slots).exact
        return decode_dense.dense_attention(
            queries, self.pages[layer], self.table, self.page_size, plan.reads, plan.splits, scale
        )

    def plan_prefill(self, prefills: Prefills) -> PrefillPlan:
        bases = prefills.ends.cumsum(0) - prefills.ends
        owners, positions = prefills.expand(
            self.first_seen(prefills.starts), prefills.ends, prefills.bounds.context
        )
        return PrefillPlan(
            self._slots(prefills.rows, prefills.positions),
            self._slots(prefills.chunk_rows[owners], positions),
            (bases[owners] + positions).masked_fill_(positions < 0, -1),
            self.contexts(prefills, bases, bases, page=None),
        )

    def write_prefilled(self, layer: int, heads: Heads, plan: PrefillPlan) -> Queries:
        return finish_heads(heads, Writes(self.pages[layer], plan.slots))

    def prefill(self, layer: int, heads: Heads, plan: PrefillPlan, scale: float) -> Tensor:
        queries = self.write_prefilled(layer, heads, plan).exact
        copy_slots(self.pages[layer], plan.context_slots, self.scratch, plan.scratch_slots)
        return prefill_attention(queries, self.scratch, plan.contexts, scale)

    def _empty(self, *shape: int) -> Tensor:
        return self.scratch.new_empty(shape)

    def _slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        pages = self.table[rows, positions // self.page_size]
        return torch.add(positions % self.page_size, pages, alpha=self.page_size).masked_fill_(
            positions < 0, -1
        )


class Fp8Store(DenseStore):
    cache_types = (CacheType("f8e4m3", "8-bit floats"),)

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.row == "heads" and cache_type in Fp8Store.cache_types

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.stream.values_per_token

    def _empty(self, *shape: int) -> Tensor:
        return self.scratch.new_empty(shape, dtype=torch.uint8)

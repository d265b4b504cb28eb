"""Pages that hold each token as it comes: unquantised, or rounded to e4m3."""

from typing import NamedTuple

import torch
from torch import Tensor

from arc.cache.stores.base import Decodes, Prefills, Store
from arc.kernels.attention import decode_dense
from arc.kernels.attention.decode_plan import Reads, Splits, plan_splits
from arc.kernels.attention.heads import Heads, Writes, finish_heads
from arc.kernels.attention.prefill import Contexts, prefill_attention
from arc.kernels.attention.slots import copy_slots


class DecodePlan(NamedTuple):
    slots: Tensor
    reads: Reads
    splits: Splits


class PrefillPlan(NamedTuple):
    slots: Tensor
    context_slots: Tensor
    scratch_slots: Tensor
    contexts: Contexts


class DenseStore(Store[DecodePlan, PrefillPlan]):
    def allocate(self, pages: int) -> None:
        self.pages = self._empty(self.layers, pages * self.page_size, *self.scratch.shape[1:])

    def plan_decode(self, decodes: Decodes) -> DecodePlan:
        slots = (
            self._slots(decodes.rows[:, None], decodes.positions)
            .masked_fill_(decodes.positions < 0, -1)
            .flatten()
        )
        reads = self.reads(decodes, decodes.positions + 1)
        return DecodePlan(
            slots, reads, plan_splits(reads, decode_dense.TILE, decode_dense.PROGRAMS // self.stream.kv_heads)
        )

    def decode(self, layer: int, heads: Heads, plan: DecodePlan, scale: float) -> Tensor:
        pages = self.pages[layer]
        queries = finish_heads(heads, Writes(pages, plan.slots)).exact
        return decode_dense.dense_attention(
            queries, pages, self.table, self.page_size, plan.reads, plan.splits, scale
        )

    def plan_prefill(self, prefills: Prefills) -> PrefillPlan:
        context = Prefills.of(((c, self.first_seen(c.start), c.end) for c in prefills.chunks), self.device)
        return PrefillPlan(
            self._slots(prefills.rows, prefills.positions),
            self._slots(context.rows, context.positions),
            context.scratch_slots,
            self.contexts(prefills.chunks),
        )

    def prefill(self, layer: int, heads: Heads, plan: PrefillPlan, scale: float) -> Tensor:
        queries = finish_heads(heads, Writes(self.pages[layer], plan.slots)).exact
        copy_slots(self.pages[layer], plan.context_slots, self.scratch, plan.scratch_slots)
        return prefill_attention(queries, self.scratch, plan.contexts, scale)

    def _empty(self, *shape: int) -> Tensor:
        return self.scratch.new_empty(shape)

    def _slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        return torch.add(
            positions % self.page_size, self.table[rows, positions // self.page_size], alpha=self.page_size
        )


class Fp8Store(DenseStore):
    def _empty(self, *shape: int) -> Tensor:
        return self.scratch.new_empty(shape, dtype=torch.uint8)

"""LoRA adapters in host memory, the device's slots for them, and what they add to a projection."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.kernels.gemm.lora import ALIGNMENT, Lora, TokenGroups, add_lora
from arc.types.errors import ArcError


class PackedAdapter(NamedTuple):
    """One adapter, laid out as a `Lora` is, for all the projections that any adapter has."""

    weights: Tensor
    table: Tensor  # [projections, 2]

    @classmethod
    def of(
        cls, pairs: Mapping[int, tuple[Tensor, Tensor]], projections: int, dtype: torch.dtype, pinned: bool
    ) -> "PackedAdapter":
        """Packs an A and a scaled B for some of the projections, by their numbers."""
        table, size = torch.zeros(projections, 2, dtype=torch.int64, pin_memory=pinned), 0
        for number, (a, b) in pairs.items():
            table[number] = torch.tensor([size, len(a)])
            size += a.numel() + b.numel()
            size += -size % ALIGNMENT.value
        weights = torch.zeros(size, dtype=dtype, pin_memory=pinned)
        for number, (a, b) in pairs.items():
            pair, start = torch.cat([a.flatten(), b.T.flatten()]), int(table[number, 0])
            weights[start : start + len(pair)] = pair
        return cls(weights, table)


class AdapterPool:
    """Holds a model's adapters, and copies them into slots. Graphs read the slots, so any adapter can run.

    Each slot has room for the largest adapter. They count from 1: slot 0 stands for the base model.
    """

    groups: TokenGroups  # of the pass that is being launched

    def __init__(self, adapters: Mapping[str, PackedAdapter], slots: int, device: str) -> None:
        self.adapters, self.slots = adapters, slots
        largest = max(adapters.values(), key=lambda adapter: len(adapter.weights))
        self.weights = largest.weights.new_zeros(slots, len(largest.weights), device=device)
        self.table = largest.table.new_zeros(1 + slots, *largest.table.shape, device=device)

    def load(self, slot: int, name: str) -> None:
        """Queues the copy of an adapter, behind the steps that still read the slot's last one."""
        weights, table = self.adapters[name]
        self.weights[slot - 1, : len(weights)].copy_(weights, non_blocking=True)
        self.table[slot].copy_(table, non_blocking=True)
        self.table[slot, :, 0] += (slot - 1) * self.weights.shape[1]

    def begin_pass(self, batch: Batch, row_slots: Tensor) -> None:
        """Groups the tokens by their rows' slots, and again if the model goes on with fewer."""
        slots = row_slots[batch.rows]

        def group(picked: Tensor) -> None:
            self.groups = TokenGroups.of(picked, self.slots)

        group(slots)
        if batch.prefills:  # or else every token is wanted
            batch.on_narrowing = lambda wanted: group(wanted.select(slots))


class LoraLayer:
    """Applies the pool's adapters to one `Linear`, whose parts are the pool's projections from `first` on."""

    def __init__(self, pool: AdapterPool, name: str, first: int, widths: tuple[int, ...]) -> None:
        self.pool, self.name, self.was_applied = pool, name, False
        parts = slice(first, first + len(widths))
        max_rank = max(int(adapter.table[parts, 1].max()) for adapter in pool.adapters.values())
        self.lora = Lora(pool.weights.flatten(), pool.table[:, parts], widths, max_rank)

    def __call__(self, x: Tensor, y: Tensor, gated: bool) -> Tensor:
        if x.shape[:-1] != self.pool.groups.slots.shape:
            raise ArcError(f"{self.name} cannot take an adapter: its inputs are not one row for each token")
        self.was_applied = True
        return add_lora(x, y, self.lora, self.pool.groups, gated)

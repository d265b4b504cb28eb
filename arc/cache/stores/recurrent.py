"""Recurrent state, which cannot be cut back: one for each row, and snapshots from which a prefix hit resumes.

A row's state holds its positions up to `folded`, all of them verified. A ring holds the inputs of the last
few and of any drafts, so rejecting a draft only moves the row's length.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from arc.cache.stores.base import CacheSettings, Shared, Store
from arc.system.lazy import import_on_use
from arc.types.layouts import CONV_TAPS, STATE_BLOCK
from arc.types.step import Step
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

    from arc.cache.inputs import Decodes, Prefills
    from arc.cache.tokens import Tokens
    from arc.cache.transfer import upload
    from arc.kernels.delta.decode import Runs, delta_decode
    from arc.kernels.delta.layer import DeltaInputs, DeltaMemory
    from arc.kernels.delta.prefill import Blocks, delta_prefill

import_on_use(__name__)


class RecurrentPlan(NamedTuple):
    runs: Runs | None
    blocks: Blocks | None
    out: Tensor  # every layer's in turn, so that padding stays zero


class RecurrentStore(Store):
    """Holds no pages, and is never quantised."""

    resume_multiple = chunk_multiple = STATE_BLOCK

    def __init__(self, stream: Stream, layers: list[int], settings: CacheSettings) -> None:
        super().__init__(stream, layers, settings)
        assert stream.recurrence
        self.shape, self.ring_slots = stream.recurrence, CONV_TAPS - 1 + settings.rollback

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.recurrence is not None

    @property
    def page_bytes(self) -> int:
        return 0

    @property
    def row_bytes(self) -> int:
        ring = self.ring_slots * self.shape.entry_width * self.settings.itemsize
        return self.state_bytes + self.shape.value_heads * ring

    @property
    def state_bytes(self) -> int:
        return 4 * self.shape.value_heads * self.shape.key_dim * self.shape.value_dim

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.memory, *self.snapshots, self.saves))

    def open(self, shared: Shared) -> None:
        self.device, self.dtype, self.rows = shared.table.device, shared.scratch.dtype, len(shared.table) - 1
        self.memory, self.snapshots = self._zeros(self.rows), self._zeros(1)
        # For each row and the padding row: the positions in its state, and the tokens that the host has
        # given it, which are no drafts even when they are replayed.
        self.folded, self.admitted = shared.table.new_zeros(2, self.rows + 1, dtype=torch.int64)
        blocks = shared.table.shape[1] * self.page_size // STATE_BLOCK + 1
        self.saves = shared.table.new_full((self.rows, blocks), -1)  # see `Blocks.saves`

    def allocate(self, pages: int) -> None:
        pass

    def allocate_snapshots(self, count: int) -> None:
        self.snapshots = self._zeros(max(1, count))  # a kernel takes no empty tensor

    def _zeros(self, sequences: int) -> DeltaMemory:
        shape, leading = self.shape, (len(self.layers), sequences, self.shape.value_heads)
        return DeltaMemory(
            torch.zeros(*leading, shape.key_dim, shape.value_dim, dtype=torch.float32, device=self.device),
            torch.zeros(*leading, self.ring_slots, shape.entry_width, dtype=self.dtype, device=self.device),
        )

    def page_views(self) -> list[Tensor]:
        return []

    def row_views(self) -> list[Tensor]:
        return [*(tensor.transpose(0, 1) for tensor in self.memory), self.folded[:, None]]

    def snapshot_views(self) -> list[Tensor]:
        return [tensor.transpose(0, 1) for tensor in self.snapshots]

    def begin_step(self, step: Step, lengths: Tensor) -> None:
        """Starts each admitted row from its snapshot or from nothing, and notes the snapshots to take."""
        if step.token_writes:
            known = [(row, position + len(tokens)) for row, position, tokens in step.token_writes]
            rows, lengths = upload(np.transpose(known), self.device)
            self.admitted[rows] = lengths
        restored = {each.row: each.slot for each in step.restores}
        for admission in step.admissions:
            for own, saved in zip(self.memory, self.snapshots, strict=True):
                if admission.row in restored:
                    own[:, admission.row] = saved[:, restored[admission.row]]
                else:
                    own[:, admission.row].zero_()
        if step.admissions:
            numbers = [(each.row, each.cached, len(each.tokens)) for each in step.admissions]
            rows, cached, admitted = upload(np.transpose(numbers), self.device)
            self.folded[rows], self.admitted[rows] = cached, admitted
            self.saves.index_fill_(0, rows, -1)
        if step.saves:
            rows, positions, slots = upload(np.transpose(step.saves), self.device)
            self.saves[rows, positions // STATE_BLOCK - 1] = slots.int()

    def plan(self, tokens: Tokens) -> RecurrentPlan:
        """Plans a pass, and moves `folded` to where it will leave each row."""
        decodes, prefills, width = tokens.decodes, tokens.prefills, self.shape.value_channels
        return RecurrentPlan(
            self._plan_runs(decodes, beside_chunks=prefills is not None) if decodes else None,
            self._plan_blocks(prefills) if prefills else None,
            torch.zeros(len(tokens.rows), width, dtype=self.dtype, device=self.device),
        )

    def _plan_runs(self, decodes: Decodes, beside_chunks: bool) -> Runs:
        count, queries = decodes.positions.shape
        if beside_chunks:
            rows, places, starts, ends = self._join(decodes.regroup(1))
        else:
            rows, starts = decodes.rows, decodes.positions[:, 0].contiguous()
            places, ends = torch.arange(0, count * queries, queries, device=self.device), starts + queries
        folded, verified = self.folded[rows], self.admitted[rows].clamp_(starts + 1, ends)
        self.folded[rows] = verified
        return Runs(rows, places, folded, starts, verified, ends)

    def _join(self, tokens: Decodes) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Joins tokens that come one by one into a run for each row: (rows, places, starts, ends)."""
        positions, places = tokens.positions[:, 0], torch.arange(len(tokens.rows), device=self.device)
        owners = tokens.rows.masked_fill(positions < 0, self.rows)

        def by_row(values: Tensor, kind: str) -> Tensor:
            absent = torch.full_like(self.folded, -1)
            return absent.scatter_reduce_(0, owners, values, kind, include_self=False)[:-1]

        starts = by_row(positions, "amin")
        rows = torch.arange(self.rows, device=self.device).masked_fill_(starts < 0, self.rows)
        return rows, by_row(places, "amin"), starts, by_row(positions, "amax") + 1

    def _plan_blocks(self, prefills: Prefills) -> Blocks:
        rows, starts, ends, bounds = prefills.chunk_rows, prefills.starts, prefills.ends, prefills.bounds
        counts = (ends - starts + (STATE_BLOCK - 1)) // STATE_BLOCK
        capacity = bounds.tokens // STATE_BLOCK + bounds.chunks
        owners, numbers = prefills.expand(torch.zeros_like(counts), counts, capacity)
        self.folded[rows.masked_fill(counts == 0, self.rows)] = ends
        spans = torch.stack([rows, prefills.places, starts, ends, counts.cumsum(0) - counts], 1)
        return Blocks(spans, owners.masked_fill_(numbers < 0, -1), self.saves)


@dataclass(frozen=True)
class RecurrentLayer:
    """One layer's state during one step."""

    store: RecurrentStore
    layer: int
    plan: RecurrentPlan

    def advance(self, inputs: DeltaInputs) -> Tensor:
        """Runs the gated delta rule on the step's tokens. The next layer overwrites the result."""
        store, (runs, blocks, out) = self.store, self.plan
        memory, snapshots = (
            DeltaMemory(each.states[self.layer], each.rings[self.layer])
            for each in (store.memory, store.snapshots)
        )
        if runs:
            delta_decode(inputs, memory, runs, store.shape, out)
        if blocks:
            delta_prefill(inputs, memory, snapshots, blocks, store.shape, out)
        return out

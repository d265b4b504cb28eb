"""What the stores of keys and values per head have in common: they also compute attention."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from arc.cache.stores.base import Shared, Store
from arc.system.lazy import import_on_use

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.cache.inputs import Chunk, Decodes, Prefills
    from arc.cache.transfer import upload
    from arc.kernels.attention.decode_plan import Reads
    from arc.kernels.attention.heads import Heads
    from arc.kernels.attention.prefill import Contexts

import_on_use(__name__)


class HeadStore(Store):
    """Writes a layer's keys and values, and attends. A plan is made once a step, for all its layers."""

    def open(self, shared: Shared) -> None:
        stream, self.table, self.device = self.stream, shared.table, shared.table.device
        scratch = shared.scratch.flatten()[: len(shared.scratch) * stream.values_per_token]
        self.scratch = scratch.view(-1, stream.kv_heads, 2, stream.head_dim)

    @abstractmethod
    def plan_decode(self, decodes: Decodes) -> Any: ...

    @abstractmethod
    def decode(self, layer: int, heads: Heads, plan: Any, scale: float) -> Tensor: ...

    @abstractmethod
    def plan_prefill(self, prefills: Prefills) -> Any: ...

    @abstractmethod
    def prefill(self, layer: int, heads: Heads, plan: Any, scale: float) -> Tensor: ...

    def first_seen(self, position: int) -> int:
        """The oldest position that a query at this one reads."""
        return max(0, position - self.stream.window + 1) if self.stream.window else 0

    def reads(self, decodes: Decodes, ends: Tensor) -> Reads:
        """The span of the pages that each decoding query reads."""
        positions, window = decodes.positions, self.stream.window
        begins = (positions - (window - 1)).clamp_min(0) if window else torch.zeros_like(positions)
        return Reads(decodes.rows, positions, begins, ends)

    def contexts(self, chunks: list[Chunk]) -> Contexts:
        """Where each chunk's queries lie in the step, and its context in scratch."""
        spans, first_query = [], 0
        for chunk in chunks:
            spans.append((first_query, chunk.size, chunk.base, chunk.start))
            first_query += chunk.size
        return Contexts(upload(spans, self.device), max(chunk.size for chunk in chunks), self.stream.window)

"""What every cache format does with a step's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from arc.cache.transfer import upload
from arc.kernels.attention.decode_plan import Reads
from arc.kernels.attention.heads import Heads
from arc.kernels.attention.prefill import Contexts
from arc.types.stream import Stream

DecodePlan = TypeVar("DecodePlan")
PrefillPlan = TypeVar("PrefillPlan")


class Decodes(NamedTuple):
    """Rows that each feed the same few tokens: one, or more with drafts. Only the device knows where.

    A position may be fed again, after a draft there was rejected, so nothing may depend on what lies beyond
    a row's queries.
    """

    rows: Tensor
    positions: Tensor  # [rows, queries], consecutive; a negative one is padding, and writes nowhere
    resumed: Tensor  # where each row was admitted: it computed nothing before that


class Chunk(NamedTuple):
    """A prefill chunk. Position p of its context is gathered into scratch slot `base + p`."""

    row: int
    start: int
    end: int
    resumed: int
    base: int
    logits_from: int | None = None  # the first position whose hidden state is used; by default, the last


class Prefills(NamedTuple):
    chunks: list[Chunk]
    rows: Tensor  # these three have one entry per token
    positions: Tensor
    scratch_slots: Tensor

    @classmethod
    def of(cls, spans: Iterable[tuple[Chunk, int, int]], device: torch.device) -> "Prefills":
        """The positions from `start` to `end` of each (chunk, start, end)."""
        chunks, tokens = [], []
        for chunk, start, end in spans:
            positions = np.arange(start, end)
            chunks.append(chunk)
            tokens.append(np.stack([np.full_like(positions, chunk.row), positions, chunk.base + positions]))
        return cls(chunks, *upload(np.concatenate(tokens, 1), device))


class Store(ABC, Generic[DecodePlan, PrefillPlan]):
    """The memory of all layers that declare the same stream. A plan is made once a step, for all of them."""

    pages: Tensor

    def __init__(self, stream: Stream, layers: int, page_size: int, table: Tensor, scratch: Tensor) -> None:
        self.stream, self.layers, self.page_size, self.table = stream, layers, page_size, table
        self.scratch = scratch.flatten()[: len(scratch) * stream.values_per_token].view(
            -1, stream.kv_heads, 2, stream.head_dim
        )
        self.device = table.device

    @property
    def bytes(self) -> int:
        return self.pages.nbytes

    @abstractmethod
    def allocate(self, pages: int) -> None: ...

    @abstractmethod
    def plan_decode(self, decodes: Decodes) -> DecodePlan: ...

    @abstractmethod
    def decode(self, layer: int, heads: Heads, plan: DecodePlan, scale: float) -> Tensor: ...

    def settle(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        """Decoding has verified the rows' positions from `before` to `after`, at most a page of them."""

    @abstractmethod
    def plan_prefill(self, prefills: Prefills) -> PrefillPlan: ...

    @abstractmethod
    def prefill(self, layer: int, heads: Heads, plan: PrefillPlan, scale: float) -> Tensor: ...

    def first_seen(self, position: int) -> int:
        return max(0, position - self.stream.window + 1) if self.stream.window else 0

    def reads(self, decodes: Decodes, ends: Tensor) -> Reads:
        positions, window = decodes.positions, self.stream.window
        begins = (positions - (window - 1)).clamp_min(0) if window else torch.zeros_like(positions)
        return Reads(decodes.rows, positions, begins, ends)

    def contexts(self, chunks: list[Chunk]) -> Contexts:
        sizes = [chunk.end - chunk.start for chunk in chunks]
        firsts = np.cumsum(sizes) - sizes
        spans = [(first, size, c.base, c.start) for first, size, c in zip(firsts, sizes, chunks, strict=True)]
        return Contexts(upload(spans, self.device), max(sizes), self.stream.window)

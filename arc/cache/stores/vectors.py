"""Pages of vectors, one for every `stride` tokens, which the model's own kernels read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from arc.cache.stores.base import Shared, Store
from arc.compat import released
from arc.system.lazy import import_on_use
from arc.types.layouts import BLANK
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.cache.tokens import Tokens
    from arc.kernels.attention.heads import Writes
    from arc.kernels.attention.paged_vectors import VectorLayout
    from arc.kernels.plan_slots import Paging, paged_slots
    from arc.kernels.put_entries import put_entries

import_on_use(__name__)


TILE_BYTES = 256 * 2**20


@released
class VectorStore(Store):
    """Holds vectors unrounded, in the model's dtype. In every format, zero bytes read as zeros.

    Entry j of a sequence stands for its tokens from j * stride on, and is written by the last of them.
    """

    @staticmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        return stream.row != "heads"

    @property
    def entry_bytes(self) -> int:
        return self.settings.itemsize * self.stream.head_dim

    @property
    def page_bytes(self) -> int:
        return self.page_slots * self.entry_bytes

    def open(self, shared: Shared) -> None:
        self.table, self.dtype = shared.table[:, shared.head_pages :], shared.scratch.dtype
        self.stride = self.stream.stride
        self.paging = Paging(self.table, self.page_size, self.stride, self.page_slots)
        self.layout = VectorLayout(self.stream.head_dim, self.entry_bytes, self.page_slots)

    def allocate(self, pages: int) -> None:
        # In fours, so that every layer starts on 16 bytes: a kernel is compiled for each alignment.
        slots = (pages * self.page_slots + 5) // 4 * 4
        self.pages = self.table.new_zeros(len(self.layers), slots, self.entry_bytes, dtype=torch.uint8)

    def encode(self, vectors: Tensor) -> Tensor:
        """The bytes of each vector's entry."""
        return vectors.to(self.dtype).contiguous().view(torch.uint8)

    def gather(self, pages: Tensor, slots: Tensor) -> Tensor:
        """Decodes the entries in these slots."""
        return pages.view(self.dtype)[slots]

    def to_basis(self, x: Tensor) -> Tensor:
        """Takes queries to the orthonormal basis in which `gather` gives vectors."""
        return x

    def from_basis(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class VectorLayer:
    """One layer's vectors during one step."""

    store: VectorStore
    layer: int
    tokens: Tokens

    @property
    def pages(self) -> Tensor:
        """The layer's pages, which `load_vectors` reads with `store.table` and `store.layout`."""
        return self.store.pages[self.layer]

    @property
    def write_slots(self) -> Tensor:
        store, last = self.store, self.tokens.closing(self.store.stride)
        return self.tokens.once(store, lambda: paged_slots(last.rows, last.positions, store.paging))

    def write(self, vectors: Tensor) -> None:
        """Caches one vector for each of `tokens.closing(stride)`."""
        if len(vectors):
            put_entries(self.store.encode(vectors), Writes(self.pages, self.write_slots))

    def read(self, tile: slice, entries: Tensor) -> Tensor:
        """Gathers entries [tokens, n] of each token's sequence, in the store's basis; zeros if negative."""
        store = self.store
        slots = paged_slots.reference(
            self.tokens.rows[tile, None], entries * store.stride, store.paging, BLANK
        )
        return store.gather(self.pages, slots)

    def complete(self, tile: slice) -> Tensor:
        """For each token, the entries closed up to it, and then -1. It waits for the device."""
        counts = (self.tokens.positions[tile, None] + 1) // self.store.stride
        entries = torch.arange(int(counts.max()), device=counts.device)
        return torch.where(entries < counts, entries, -1)

    def tiles(self, entry_bytes: int) -> Iterator[tuple[slice, int]]:
        """Cuts the step so that working memory is bounded; gives each cut with the most entries it can see.

        The caller needs `entry_bytes` for each token and each entry that it can see.
        """
        store = self.store
        for run, longest in self.tokens.parts(store.table.shape[1] * store.page_slots * store.stride):
            entries = longest // store.stride
            size = max(1, TILE_BYTES // max(1, entries * entry_bytes))
            for start in run[::size]:
                yield slice(start, min(start + size, run.stop)), entries

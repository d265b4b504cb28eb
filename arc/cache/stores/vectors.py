"""Pages of vectors, one for every `stride` tokens, which the model's own kernels read."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from arc.cache.stores.vector_formats import format_of
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Writes
from arc.kernels.put_rows import put_rows
from arc.types.footprint import Footprint
from arc.types.stream import Stream

# Two slots follow the pages, so that no shape depends on which tokens are padding.
BLANK, DISCARD = -2, -1  # one always reads as zeros; a write to the other is skipped, or never read
TILE_BYTES = 256 * 2**20


class VectorStore:
    """Entry j of a sequence stands for its tokens from j * stride on, and is written by the last of them."""

    def __init__(
        self, stream: Stream, layers: int, footprint: Footprint, table: Tensor, dtype: torch.dtype
    ) -> None:
        self.stride, self.layers, self.table = stream.stride, layers, table[:, footprint.head_pages :]
        self.format = format_of(stream, footprint, dtype, table.device)
        self.per_page = self.format.layout.per_page

    @property
    def bytes(self) -> int:
        return self.pages.nbytes

    def allocate(self, pages: int) -> None:
        # In fours, so that every layer starts on 16 bytes: a kernel is compiled for each alignment.
        self.pages: Tensor = self.format.zeros(self.layers, (pages * self.per_page + 5) // 4 * 4)

    def slots(self, rows: Tensor, entries: Tensor, absent: int) -> Tensor:
        """A negative entry gets the slot `absent`."""
        pages = self.table[rows, entries.clamp_min(0) // self.per_page].long()
        return (pages * self.per_page + entries % self.per_page).masked_fill_(entries < 0, absent)


@dataclass(frozen=True)
class VectorLayer:
    """One layer's vectors during one step."""

    store: VectorStore
    layer: int
    tokens: Tokens

    @property
    def pages(self) -> Tensor:
        """With `store.table` and `store.format.layout`, what `load_vectors` reads."""
        return self.store.pages[self.layer]

    def write(self, vectors: Tensor) -> None:
        """Takes one vector for each of `tokens.closing(stride)`."""
        store, (_, rows, positions) = self.store, self.tokens.closing(self.store.stride)
        slots = self.tokens.once(store, lambda: store.slots(rows, positions // store.stride, DISCARD))
        if len(vectors):
            put_rows(store.format.encode(vectors), Writes(self.pages, slots))

    def read(self, tile: slice, entries: Tensor) -> Tensor:
        """Entries [tokens, n] of each token's sequence, in the format's basis. A negative one is zeros."""
        slots = self.store.slots(self.tokens.rows[tile, None], entries, BLANK)
        return self.store.format.gather(self.pages, slots)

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
        for run, longest in self.tokens.parts(store.table.shape[1] * store.per_page * store.stride):
            entries = longest // store.stride
            size = max(1, TILE_BYTES // max(1, entries * entry_bytes))
            for start in run[::size]:
                yield slice(start, min(start + size, run.stop)), entries

"""Pages of vectors, one for every `stride` tokens, which the model gathers and reads itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from arc.cache.tokens import Tokens
from arc.cache.vector_formats import format_of
from arc.types.footprint import Footprint
from arc.types.stream import Stream

# Two slots follow the pages, so that no shape depends on which tokens are padding.
BLANK, DISCARD = -2, -1  # one is never written and reads as zeros; the other is never read
TILE_BYTES = 512 * 2**20


class VectorStore:
    """Entry j of a sequence stands for its tokens from j * stride on, and is written by the last of them."""

    def __init__(
        self, stream: Stream, layers: int, footprint: Footprint, table: Tensor, dtype: torch.dtype
    ) -> None:
        self.stride, self.layers, self.table = stream.stride, layers, table[:, footprint.head_pages :]
        self.per_page = footprint.page_size // stream.stride
        self.format = format_of(stream, footprint, dtype, table.device)

    @property
    def bytes(self) -> int:
        return self.pages.nbytes

    def allocate(self, pages: int) -> None:
        self.pages: Tensor = self.format.zeros(self.layers, pages * self.per_page + 2)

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

    def write(self, vectors: Tensor) -> None:
        """Takes one vector for each of `tokens.closing(stride)`."""
        store, (_, rows, positions) = self.store, self.tokens.closing(self.store.stride)
        slots = self.tokens.once(store, lambda: store.slots(rows, positions // store.stride, DISCARD))
        if len(vectors):
            store.pages[self.layer][slots] = store.format.encode(vectors)

    def read(self, tile: slice, entries: Tensor) -> Tensor:
        """Entries [tokens, n] of each token's sequence, in the format's basis. A negative one is zeros."""
        slots = self.store.slots(self.tokens.rows[tile, None], entries, BLANK)
        return self.store.format.gather(self.store.pages[self.layer], slots)

    def complete(self, tile: slice, count: int) -> Tensor:
        """The first `count` entries, for each token: -1 where it or an earlier token has not closed one."""
        positions = self.tokens.positions[tile, None]
        entries = torch.arange(count, device=positions.device)
        return torch.where(entries < (positions + 1) // self.store.stride, entries, -1)

    def tiles(self, token_bytes: int, entry_bytes: int) -> Iterator[tuple[slice, int]]:
        """Cuts the step so that working memory is bounded; gives each cut with the most entries it can see.

        The caller needs `token_bytes` for a token, and `entry_bytes` more for each entry that it can see.
        """
        store = self.store
        for run, longest in self.tokens.parts(store.table.shape[1] * store.per_page * store.stride):
            entries = longest // store.stride
            size = max(1, TILE_BYTES // (token_bytes + entries * entry_bytes))
            for start in run[::size]:
                yield slice(start, min(start + size, run.stop)), entries

"""The whole KV cache: one store for each kind of stream, and one set of block tables for each lifetime."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from arc.cache.stores import stores_for
from arc.cache.stores.base import CacheSettings, Shared
from arc.types.stream import Stream


class Cache:
    """Starts with one page per group, enough for a measuring warm-up; `allocate` then sizes it for good."""

    def __init__(
        self,
        streams: Sequence[Stream],
        key_balance: Callable[[int], Tensor],
        settings: CacheSettings,
        rows: int,
        max_seq_len: int,
        scratch_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.stores, self.rollback = stores_for(streams, settings), settings.rollback
        # Each layer's store, and its place among that store's layers.
        self.layers = [(self.stores[s], self.stores[s].layers.index(i)) for i, s in enumerate(streams)]
        self.windows = list(dict.fromkeys(stream.window for stream in streams))  # one for each group
        head_pages = max(store.head_pages for store in self.stores.values())
        columns = head_pages + math.ceil(max_seq_len / settings.page_size)
        self.tables = torch.zeros(len(self.windows), rows + 1, columns, dtype=torch.int32, device=device)
        widest = max((stream.values_per_token for stream in streams if stream.row == "heads"), default=0)
        scratch = torch.empty(scratch_tokens, widest, dtype=dtype, device=device)
        for stream, store in self.stores.items():
            store.open(Shared(self.tables[self.group_of(stream)], head_pages, scratch, key_balance))
        self.allocate([1] * len(self.windows))

    def group_of(self, stream: Stream) -> int:
        return self.windows.index(stream.window)

    def allocate(self, pages: Sequence[int], snapshots: int = 0) -> None:
        """Gives each group its number of pages. Graphs must be captured after this."""
        for stream, store in self.stores.items():
            store.allocate(pages[self.group_of(stream)])
            store.allocate_snapshots(snapshots)

    def commit(self, rows: Tensor, before: Tensor, after: Tensor, drafter: bool = False) -> None:
        """Calls `Store.commit` on the model's stores, or on the drafter's."""
        for stream, store in self.stores.items():
            if stream.drafter == drafter:
                store.commit(rows, before, after)

    def views(self) -> list[list[Tensor]]:
        """The stores' memory, for each kind of `Copy`."""
        views: list[list[Tensor]] = [[] for _ in range(len(self.windows) + 2)]
        for stream, store in self.stores.items():
            views[self.group_of(stream)] += store.page_views()
            views[-2] += store.snapshot_views()
            views[-1] += store.row_views()
        return views

    @property
    def bytes(self) -> int:
        return sum(store.bytes for store in self.stores.values())

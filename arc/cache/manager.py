"""The whole KV cache: one store per kind of stream, and one page table per lifetime."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from arc.cache.stores.base import Store
from arc.cache.stores.dense import DenseStore, Fp8Store
from arc.cache.stores.ring import RingStore
from arc.cache.stores.turboquant import TurboQuantStore
from arc.cache.stores.vectors import VectorStore
from arc.types.footprint import Footprint
from arc.types.stream import Stream


class Cache:
    """Starts with one page per group, enough for a measuring warm-up; `allocate` then sizes it for good."""

    def __init__(
        self,
        streams: Sequence[Stream],
        key_balance: Callable[[int], Tensor],
        footprint: Footprint,
        rows: int,
        max_seq_len: int,
        scratch_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.windows = list(dict.fromkeys(stream.window for stream in streams))  # one for each group
        columns = footprint.head_pages + -(-max_seq_len // footprint.page_size)
        self.tables = torch.zeros(len(self.windows), rows + 1, columns, dtype=torch.int32, device=device)
        # One layer's worth: each layer gathers its prefill contexts here in turn.
        widest = max((stream.values_per_token for stream in streams if stream.row == "heads"), default=0)
        scratch = torch.empty(scratch_tokens, widest, dtype=dtype, device=device)
        self.stores: dict[Stream, Store[Any, Any]] = {}
        self.vectors: dict[Stream, VectorStore] = {}
        self.rings: dict[Stream, RingStore] = {}
        for stream in dict.fromkeys(streams):
            layers = [layer for layer, other in enumerate(streams) if other == stream]
            table = self.tables[self.windows.index(stream.window)]
            if stream.ring:
                self.rings[stream] = RingStore(stream.ring, stream.head_dim, len(layers), footprint, table)
            elif stream.row != "heads":
                self.vectors[stream] = VectorStore(stream, len(layers), footprint, table, dtype)
            elif footprint.cache_type.packed:
                balances = torch.stack([key_balance(layer) for layer in layers])
                self.stores[stream] = TurboQuantStore(stream, footprint, balances, table, scratch)
            else:
                kind = Fp8Store if footprint.cache_type.name == "f8e4m3" else DenseStore
                self.stores[stream] = kind(stream, len(layers), footprint.page_size, table, scratch)
        # Each layer's stream, and its place among that store's layers.
        self.layers = [(stream, streams[:layer].count(stream)) for layer, stream in enumerate(streams)]
        self.allocate([1] * len(self.windows))

    def allocate(self, pages: Sequence[int]) -> None:
        """Gives each group its number of pages. Graphs must be captured after this."""
        for stream, store in self._all_stores().items():
            store.allocate(pages[self.windows.index(stream.window)])

    def settle(self, rows: Tensor, before: Tensor, after: Tensor, drafter: bool = False) -> None:
        """See `Store.settle`."""
        for stream, store in self.stores.items():
            if stream.drafter == drafter:
                store.settle(rows, before, after)

    def resume(self, rows: Tensor, lengths: Tensor) -> None:
        """These rows were just admitted, with this many tokens already in their pages."""
        for ring in self.rings.values():
            ring.resume(rows, lengths)

    def resize_rings(self, bounds: Sequence[tuple[int, int]], lengths: Tensor) -> int:
        """See `RingStore.resize`. Returns how many took another width."""
        return sum(ring.resize(bounds, lengths) for ring in self.rings.values())

    @property
    def bytes(self) -> int:
        return sum(store.bytes for store in self._all_stores().values())

    def _all_stores(self) -> dict[Stream, Store[Any, Any] | VectorStore | RingStore]:
        return {**self.stores, **self.vectors, **self.rings}

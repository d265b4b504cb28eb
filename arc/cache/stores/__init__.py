"""One module for each kind of cache storage. Importing them, and asking for sizes, does not import torch."""

from collections.abc import Sequence

from arc.cache.stores.base import CacheSettings, Store
from arc.cache.stores.dense import DenseStore, Fp8Store
from arc.cache.stores.fp8_vectors import Fp8VectorStore
from arc.cache.stores.packed_vectors import PackedVectorStore
from arc.cache.stores.recurrent import RecurrentStore
from arc.cache.stores.ring import RingStore
from arc.cache.stores.turboquant import TurboQuantStore
from arc.cache.stores.vectors import VectorStore
from arc.types.stream import Stream

# A stream goes to the first that holds it.
STORES = (
    RecurrentStore,
    RingStore,
    PackedVectorStore,
    Fp8VectorStore,
    VectorStore,
    TurboQuantStore,
    Fp8Store,
    DenseStore,
)
CACHE_TYPES = {cache_type.name: cache_type for store in STORES for cache_type in store.cache_types}


def stores_for(streams: Sequence[Stream], settings: CacheSettings) -> dict[Stream, Store]:
    """One store, without memory yet, for all the layers that declare the same stream."""
    stores: dict[Stream, Store] = {}
    for stream in dict.fromkeys(streams):
        kind: type[Store] = next(store for store in STORES if store.holds(stream, settings.cache_type))
        stores[stream] = kind(stream, [i for i, other in enumerate(streams) if other == stream], settings)
    return stores

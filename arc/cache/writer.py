"""Caches keys and values that no query of the step reads, such as a block drafter's context."""

from arc.cache.manager import Cache
from arc.cache.stores.heads import HeadStore
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Heads


class Writer:
    """Writes an entry for each of a step's tokens to the drafter's streams, which are numbered from 0."""

    def __init__(self, cache: Cache, tokens: Tokens) -> None:
        self.positions, decodes, prefills = tokens.positions, tokens.decodes, tokens.prefills
        self._layers = [(store, index) for store, index in cache.layers if store.stream.drafter]
        stores = [
            each for each in cache.stores.values() if isinstance(each, HeadStore) and each.stream.drafter
        ]
        self._slots = {store: store.decode_slots(decodes) for store in stores} if decodes else {}
        self._plans = {store: store.plan_prefill(prefills) for store in stores} if prefills else {}

    def write(self, layer: int, heads: Heads) -> None:
        store, index = self._layers[layer]
        assert isinstance(store, HeadStore)
        if self._plans:
            store.write_prefilled(index, heads, self._plans[store])
        if self._slots:
            slots = self._slots[store]
            store.write_decoded(index, heads.part(slice(len(slots))), slots)

"""A step as a model sees it."""

import torch
from torch import Tensor

from arc.cache.cache import Cache
from arc.cache.store import Decodes, Prefills
from arc.kernels.heads import Heads


class Batch:
    """The step's tokens in one flat list, the decoding rows' first, and the way to their caches."""

    def __init__(self, cache: Cache, decodes: Decodes | None, prefills: Prefills | None) -> None:
        parts = [part for part in (decodes, prefills) if part]
        self.rows = _join([part.rows for part in parts])
        self.positions = _join([part.positions for part in parts])
        self._cache, self._decoding = cache, len(decodes.rows) if decodes else 0
        stores = cache.stores.items()
        self._decodes = {stream: store.plan_decode(decodes) for stream, store in stores} if decodes else {}
        self._prefills = (
            {stream: store.plan_prefill(prefills) for stream, store in stores} if prefills else {}
        )

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """Remembers the keys and values in the model's `layer`th stream; returns [tokens, heads, dim]."""
        stream, index = self._cache.layers[layer]
        store, parts = self._cache.stores[stream], []
        if self._decodes:
            parts.append(store.decode(index, heads.part(slice(self._decoding)), self._decodes[stream], scale))
        if self._prefills:
            parts.append(
                store.prefill(index, heads.part(slice(self._decoding, None)), self._prefills[stream], scale)
            )
        return _join(parts)

    def finish(self) -> None:
        for stream, plan in self._decodes.items():
            self._cache.stores[stream].finish_decode(plan)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)

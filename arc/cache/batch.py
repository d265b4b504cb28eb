"""A step as a model sees it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arc.cache.manager import Cache
from arc.cache.readers import Readers
from arc.cache.stores.base import Decodes, Prefills
from arc.cache.stores.ring import RingLayer
from arc.cache.stores.vectors import VectorLayer
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Heads


class Batch:
    """The step's tokens in one flat list, the decoding rows' first, and the way to their caches."""

    def __init__(
        self, cache: Cache, decodes: Decodes | None, prefills: Prefills | None, drafter: bool = False
    ) -> None:
        """A drafter's pass sees only its own streams, numbered from 0, and so does the model's."""
        parts = [(prefills.rows, prefills.positions)] if prefills else []
        if decodes:
            parts.insert(
                0, (decodes.rows[:, None].expand_as(decodes.positions).flatten(), decodes.positions.flatten())
            )
        self.rows, self.positions = (_join(list(column)).contiguous() for column in zip(*parts, strict=True))
        self.decodes, self.prefills = decodes, prefills
        self._cache, self._decoding = cache, decodes.positions.numel() if decodes else 0
        self.tokens = Tokens(decodes, prefills, self.rows, self.positions)
        self._layers = [layer for layer in cache.layers if layer[0].drafter == drafter]
        stores = [(stream, store) for stream, store in cache.stores.items() if stream.drafter == drafter]
        self._stores, self.chunks = dict(stores), prefills.chunks if prefills else []
        self._decodes = {stream: store.plan_decode(decodes) for stream, store in stores} if decodes else {}
        self._prefills = (
            {stream: store.plan_prefill(prefills) for stream, store in stores} if prefills else {}
        )

    def prefill_inputs(self) -> list[Tensor]:
        """All that a pass reads of its chunks, beyond shapes. Each may be padded at its end with -1."""
        return list(_tensors_in((self.prefills, *self._prefills.values())))

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """Remembers the keys and values in the model's `layer`th stream; returns [tokens, heads, dim]."""
        stream, index = self._layers[layer]
        store, parts = self._cache.stores[stream], []
        if self._decodes:
            parts.append(store.decode(index, heads.part(slice(self._decoding)), self._decodes[stream], scale))
        if self._prefills:
            parts.append(
                store.prefill(index, heads.part(slice(self._decoding, None)), self._prefills[stream], scale)
            )
        return _join(parts)

    def readers(self) -> Readers:
        """The tokens that need logits, for layers that only read streams. Set `ModelSpec.shares_streams`."""
        return Readers(
            self._layers, self._stores, self._decoding, self._decodes, self.chunks, self.rows.device
        )

    def vectors(self, layer: int) -> VectorLayer:
        """The model's `layer`th stream, if that is one of paged vectors."""
        stream, index = self._layers[layer]
        return VectorLayer(self._cache.vectors[stream], index, self.tokens)

    def ring(self, layer: int) -> RingLayer:
        stream, index = self._layers[layer]
        return RingLayer(self._cache.rings[stream], index, self.tokens)


def _tensors_in(tree: object) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple):
        for branch in tree:
            yield from _tensors_in(branch)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)

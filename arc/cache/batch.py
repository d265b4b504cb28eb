"""A step as a model sees it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arc.cache.inputs import Decodes, Prefills
from arc.cache.manager import Cache
from arc.cache.readers import Readers
from arc.cache.stores.heads import HeadStore
from arc.cache.stores.ring import RingLayer, RingStore
from arc.cache.stores.vectors import VectorLayer, VectorStore
from arc.cache.tokens import Tokens
from arc.kernels.attention.heads import Heads


class Batch:
    """The step's tokens in one flat list, the decoding rows' first, and the way to their caches."""

    def __init__(
        self, cache: Cache, decodes: Decodes | None, prefills: Prefills | None, drafter: bool = False
    ) -> None:
        """A drafter's pass sees only its own streams, numbered from 0, and so does the model's."""
        rows, positions = [], []
        if decodes:
            rows.append(decodes.rows[:, None].expand_as(decodes.positions).flatten())
            positions.append(decodes.positions.flatten())
        if prefills:
            rows.append(prefills.rows)
            positions.append(prefills.positions)
        self.rows, self.positions = _join(rows).contiguous(), _join(positions).contiguous()
        self.decodes, self.prefills, self.chunks = decodes, prefills, prefills.chunks if prefills else []
        self.tokens = Tokens(decodes, prefills, self.rows, self.positions)
        self._layers = [(store, index) for store, index in cache.layers if store.stream.drafter == drafter]
        self._attending = [
            store
            for store in cache.stores.values()
            if isinstance(store, HeadStore) and store.stream.drafter == drafter
        ]
        self._decode_plans = {store: store.plan_decode(decodes) for store in self._attending if decodes}
        self._prefill_plans = {store: store.plan_prefill(prefills) for store in self._attending if prefills}

    def prefill_inputs(self) -> list[Tensor]:
        """All that a pass reads of its chunks, beyond shapes. Each may be padded at its end with -1."""
        return list(_tensors_in((self.prefills, *self._prefill_plans.values())))

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """Caches the keys and values in the model's `layer`th stream, and attends: [tokens, heads, dim]."""
        store, index = self._layers[layer]
        assert isinstance(store, HeadStore)
        parts, split = [], self.tokens.num_decoding
        if self.decodes:
            parts.append(store.decode(index, heads.part(slice(split)), self._decode_plans[store], scale))
        if self.prefills:
            chunks = heads.part(slice(split, None))
            parts.append(store.prefill(index, chunks, self._prefill_plans[store], scale))
        return _join(parts)

    def readers(self) -> Readers:
        """The tokens that need logits, for layers that only read streams. Set `ModelSpec.shares_streams`."""
        return Readers(self._layers, self._attending, self._decode_plans, self.tokens)

    def vectors(self, layer: int) -> VectorLayer:
        """The model's `layer`th stream, which must be one of paged vectors."""
        store, index = self._layers[layer]
        assert isinstance(store, VectorStore)
        return VectorLayer(store, index, self.tokens)

    def ring(self, layer: int) -> RingLayer:
        """The model's `layer`th stream, which must be a ring."""
        store, index = self._layers[layer]
        assert isinstance(store, RingStore)
        return RingLayer(store, index, self.tokens)


def _tensors_in(tree: object) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple):
        for branch in tree:
            yield from _tensors_in(branch)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)

"""Attention for layers that have no keys of their own, and only read another layer's stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arc.cache.inputs import Decodes
from arc.cache.stores.base import Store
from arc.cache.stores.heads import HeadStore
from arc.cache.tokens import Tokens
from arc.cache.transfer import upload
from arc.kernels.attention.heads import Heads

BLOCK = 256  # prompt positions that attend at once; the decode kernels are compiled for at least this many


class Readers:
    """The tokens that need logits. Such layers leave nothing for later tokens, so they run only on these.

    They attend as decoding queries do, once the stream's owner has written the step's tokens.
    """

    def __init__(
        self,
        layers: Sequence[tuple[Store, int]],
        stores: Sequence[HeadStore],
        decode_plans: Mapping[HeadStore, Any],
        tokens: Tokens,
    ) -> None:
        device, decoding = tokens.rows.device, tokens.num_decoding
        self._layers, self._total = layers, decoding
        self._parts = [(decoding, decode_plans)] if decoding else []
        places, queries = list(range(decoding)), []
        for chunk in tokens.chunks:
            first = chunk.end - 1 if chunk.logits_from is None else chunk.logits_from
            places += range(self._total + first - chunk.start, self._total + chunk.size)
            queries += [(chunk.row, position, chunk.resumed) for position in range(first, chunk.end)]
            self._total += chunk.size
        self.count = len(places)
        self._index = upload(places, device) if tokens.chunks else None
        for start in range(0, len(queries), BLOCK):
            rows, positions, resumed = upload(np.transpose(queries[start : start + BLOCK]), device)
            block = Decodes(rows, positions[:, None], resumed)
            self._parts.append((len(rows), {store: store.plan_decode(block) for store in stores}))

    def select(self, x: Tensor) -> Tensor:
        """Picks these tokens from a tensor of all the step's."""
        return x if self._index is None else x[self._index]

    def spread(self, x: Tensor) -> Tensor:
        """The reverse of `select`, with zeros elsewhere."""
        if self._index is None:
            return x
        return x.new_zeros(self._total, *x.shape[1:]).index_copy_(0, self._index, x)

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """As `Batch.attend`, for heads that are only queries."""
        store, index = self._layers[layer]
        assert isinstance(store, HeadStore)
        outs, start = [], 0
        for count, plans in self._parts:
            outs.append(store.decode(index, heads.part(slice(start, start + count)), plans[store], scale))
            start += count
        return outs[0] if len(outs) == 1 else torch.cat(outs)

"""Attention for layers that have no keys of their own, and only read another layer's stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arc.cache.stores.base import Chunk, Decodes, Store
from arc.cache.transfer import upload
from arc.kernels.attention.heads import Heads
from arc.types.stream import Stream

BLOCK = 256  # prompt positions that attend at once; the decode kernels are compiled for at least this many


class Readers:
    """Such layers leave nothing for later tokens, so they run only where logits are needed.

    Those positions attend as decoding queries do, once the stream's owner has written the step's tokens.
    """

    def __init__(
        self,
        layers: Sequence[tuple[Stream, int]],
        stores: Mapping[Stream, Store[Any, Any]],
        decoding: int,
        plans: Mapping[Stream, Any],
        chunks: Sequence[Chunk],
        device: torch.device,
    ) -> None:
        """The step has `decoding` tokens, whose `plans` are made already, and then the chunks'."""
        self._layers, self._stores = layers, stores
        self._parts = [(decoding, plans)] if decoding else []
        wanted, self._total = [], decoding
        for chunk in chunks:
            first = chunk.end - 1 if chunk.logits_from is None else chunk.logits_from
            offset = self._total - chunk.start
            wanted += [(offset + at, chunk.row, at, chunk.resumed) for at in range(first, chunk.end)]
            self._total += chunk.end - chunk.start
        self.count = decoding + len(wanted)
        self._index = upload([*range(decoding), *(entry[0] for entry in wanted)], device) if chunks else None
        for start in range(0, len(wanted), BLOCK):
            _, rows, positions, resumed = upload(np.transpose(wanted[start : start + BLOCK]), device)
            block = Decodes(rows, positions[:, None], resumed)
            self._parts.append(
                (len(rows), {stream: store.plan_decode(block) for stream, store in stores.items()})
            )

    def select(self, x: Tensor) -> Tensor:
        """From a row per token of the step, the rows of these positions."""
        return x if self._index is None else x[self._index]

    def spread(self, x: Tensor) -> Tensor:
        """The reverse of `select`, with zeros elsewhere."""
        if self._index is None:
            return x
        return x.new_zeros(self._total, *x.shape[1:]).index_copy_(0, self._index, x)

    def attend(self, layer: int, heads: Heads, scale: float) -> Tensor:
        """As `Batch.attend`, for heads that are only queries."""
        (stream, index), outs, start = self._layers[layer], [], 0
        for count, plans in self._parts:
            outs.append(
                self._stores[stream].decode(
                    index, heads.part(slice(start, start + count)), plans[stream], scale
                )
            )
            start += count
        return outs[0] if len(outs) == 1 else torch.cat(outs)

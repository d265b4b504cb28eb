"""A step's tokens as streams with a stride see them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from arc.cache.store import Decodes, Prefills
from arc.cache.transfer import upload

T = TypeVar("T")


class Closing(NamedTuple):
    """The tokens that end a group. Only the device knows where a decoding row is, so each has its places."""

    places: Tensor  # in the step's flat list
    rows: Tensor
    positions: Tensor  # negative in a place that no token fills


class Tokens:
    """Also keeps what is planned once a step for all layers."""

    def __init__(
        self, decodes: Decodes | None, prefills: Prefills | None, rows: Tensor, positions: Tensor
    ) -> None:
        self.rows, self.positions = rows, positions
        self._decodes, self._chunks = decodes, prefills.chunks if prefills else []
        self._decoding = decodes.positions.numel() if decodes else 0
        self._plans: dict[Hashable, Any] = {}

    def once(self, key: Hashable, plan: Callable[[], T]) -> T:
        if key not in self._plans:
            self._plans[key] = plan()
        return self._plans[key]

    def parts(self, limit: int) -> list[tuple[range, int]]:
        """Runs of the flat list, each with a bound on its contexts. A decoding row's is `limit`."""
        longest = max((chunk.end for chunk in self._chunks), default=0)
        runs = [(range(self._decoding), limit), (range(self._decoding, len(self.rows)), longest)]
        return [(run, bound) for run, bound in runs if run]

    def closing(self, stride: int) -> Closing:
        return self.once(("closing", stride), lambda: self._closing(stride))

    def extents(self) -> tuple[Tensor, Tensor]:
        """For each token, where its row's share of the step starts and ends."""
        return self.once("extents", self._extents)

    def _closing(self, stride: int) -> Closing:
        device, places, filled = self.rows.device, [], []
        if stride == 1:
            return Closing(torch.arange(len(self.rows), device=device), self.rows, self.positions)
        if self._decodes:
            count, queries = self._decodes.positions.shape
            first = stride - 1 - self._decodes.positions[:, :1] % stride
            offsets = first + torch.arange(0, queries, stride, device=device)
            starts = torch.arange(count, device=device)[:, None] * queries
            places.append((starts + offsets.clamp_max(queries - 1)).flatten())
            filled.append((offsets < queries).flatten())
        if self._chunks:
            positions = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in self._chunks])
            places.append(upload(self._decoding + np.flatnonzero(positions % stride == stride - 1), device))
            filled.append(torch.ones_like(places[-1], dtype=torch.bool))
        index = torch.cat(places)
        return Closing(index, self.rows[index], self.positions[index].masked_fill_(~torch.cat(filled), -1))

    def _extents(self) -> tuple[Tensor, Tensor]:
        parts = []
        if self._decodes:
            positions = self._decodes.positions
            ends = positions.amax(1, keepdim=True) + 1
            parts.append(torch.stack([positions[:, :1], ends]).expand(2, *positions.shape).flatten(1))
        if self._chunks:
            spans = np.array([(chunk.start, chunk.end) for chunk in self._chunks])
            parts.append(upload(spans.repeat(spans[:, 1] - spans[:, 0], 0).T, self.rows.device))
        starts, ends = torch.cat(parts, 1)
        return starts, ends

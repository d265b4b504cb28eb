"""A step's tokens as streams with a stride see them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from arc.cache.inputs import Decodes, Prefills

T = TypeVar("T")


class Closing(NamedTuple):
    """The tokens that end a block. Only the device knows where a decoding row is, so each has its places."""

    places: Tensor  # in the step's flat list
    rows: Tensor
    positions: Tensor  # negative in a place that no token fills


class Tokens:
    """The step's flat list of tokens, and what is planned for it once for all layers.

    A plan may take its shapes from the host, but its values only from the device: a graph replays it for
    other tokens.
    """

    def __init__(
        self, decodes: Decodes | None, prefills: Prefills | None, rows: Tensor, positions: Tensor
    ) -> None:
        self.rows, self.positions = rows, positions
        self._decodes, self.chunks = decodes, prefills.chunks if prefills else []
        self.num_decoding = decodes.positions.numel() if decodes else 0
        self._plans: dict[Hashable, Any] = {}

    def once(self, key: Hashable, plan: Callable[[], T]) -> T:
        """The result of `plan`, which runs only at the step's first call with this key."""
        if key not in self._plans:
            self._plans[key] = plan()
        return self._plans[key]

    def forget_plans(self) -> None:
        self._plans.clear()

    def parts(self, limit: int) -> list[tuple[range, int]]:
        """Runs of the flat list, each with a bound on its contexts. A decoding row's is `limit`."""
        longest = max((chunk.end for chunk in self.chunks), default=0)
        runs = [(range(self.num_decoding), limit), (range(self.num_decoding, len(self.rows)), longest)]
        return [(run, bound) for run, bound in runs if run]

    def closing(self, stride: int) -> Closing:
        """The tokens that end a block of `stride`."""
        return self.once(("closing", stride), lambda: self._closing(stride))

    def extents(self, table_rows: int) -> tuple[Tensor, Tensor]:
        """For each token, where its row's share of the step starts and ends."""

        def bound(kind: str) -> Tensor:
            rows, bounds = self.rows % table_rows, self.positions.new_empty(table_rows)
            return bounds.scatter_reduce_(0, rows, self.positions, kind, include_self=False)[rows]

        return self.once("extents", lambda: (bound("amin"), bound("amax") + 1))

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
        if self.chunks:
            count = sum(chunk.end // stride - chunk.start // stride for chunk in self.chunks)
            closes = self.positions[self.num_decoding :].clamp_min(0) % stride == stride - 1
            firsts = closes.byte().argsort(descending=True, stable=True)[:count]
            places.append(self.num_decoding + firsts)
            filled.append(closes[firsts])
        index = torch.cat(places)
        return Closing(index, self.rows[index], self.positions[index].masked_fill_(~torch.cat(filled), -1))

"""A step's tokens as streams with a stride see them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from arc.cache.inputs import Decodes, Prefills
from arc.kernels.plan_slots import Closing, find_closing

T = TypeVar("T")


class Tokens:
    """The step's flat list of tokens, and what is planned for it once for all layers."""

    def __init__(self, decodes: Decodes | None, prefills: Prefills | None) -> None:
        self.decodes, self.prefills = decodes, prefills
        self._generated = decodes.positions.numel() if decodes else 0
        self._plans: dict[Hashable, Any] = {}
        if prefills:
            self.rows, self.positions = prefills.rows, prefills.positions
            if decodes:
                self.positions = self.overlay(prefills.positions.clone(), decodes.positions.flatten())
        elif decodes:
            self.rows = decodes.rows[:, None].expand_as(decodes.positions).flatten().contiguous()
            self.positions = decodes.positions.flatten().contiguous()

    def overlay(self, prefilled: Tensor | None, decoded: Tensor | None) -> Tensor:
        """Joins the results for the chunks' tokens, in place, with those for the leading, generated ones."""
        if prefilled is None or decoded is None or self.decodes is None:
            result = decoded if prefilled is None else prefilled
            assert result is not None
            return result
        positions, leading = self.decodes.positions, prefilled[: len(decoded)]
        generated = self.once("generated", lambda: positions.flatten() >= 0)
        torch.where(generated.view(-1, *[1] * (decoded.dim() - 1)), decoded, leading, out=leading)
        return prefilled

    def once(self, key: Hashable, plan: Callable[[], T]) -> T:
        """The result of `plan`, which runs only at the step's first call with this key."""
        if key not in self._plans:
            self._plans[key] = plan()
        return self._plans[key]

    def parts(self, limit: int) -> list[tuple[range, int]]:
        """Runs of the flat list, each with a bound on its contexts. A decoding row's is `limit`."""
        longest = self.prefills.bounds.longest if self.prefills else 0
        runs = [(range(self._generated), limit), (range(self._generated, len(self.rows)), longest)]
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
        total = len(self.rows)
        if stride == 1:
            return Closing(torch.arange(total, device=self.rows.device), self.rows, self.positions)
        if not self.prefills:
            assert self.decodes
            return find_closing(self.rows, self.positions, self.decodes.positions.shape[1], stride)
        # Each sequence closes at most one more block than its tokens would fill.
        count = total // stride + self._generated + self.prefills.bounds.chunks
        closes = self.positions.clamp_min(0) % stride == stride - 1
        places = closes.byte().argsort(descending=True, stable=True)[:count]
        return Closing(places, self.rows[places], self.positions[places].masked_fill_(~closes[places], -1))

"""Projections, and the gated MLP made of them."""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arc.kernels.linear import linear, silu_gate
from arc.kernels.narrow_linear import is_narrow, narrow_linear
from arc.kernels.packed_linear import packed_linear
from arc.kernels.weight_formats import Matrix
from arc.types.packing import Packing
from arc.weights.packed import FORMATS


class Linear(nn.Module):
    """Given named `outputs`, it stacks those siblings of a checkpoint and computes them in one product."""

    def __init__(
        self,
        inputs: int,
        outputs: int | Mapping[str, int],
        bias: bool = False,
        packing: Packing | None = None,
    ) -> None:
        super().__init__()
        self.parts = {} if isinstance(outputs, int) else dict(outputs)
        rows = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.format = FORMATS[packing] if packing else None
        weight, scales = self.format.empty(rows, inputs) if self.format else Matrix(torch.empty(rows, inputs))
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scales = None if scales is None else nn.Parameter(scales, requires_grad=False)
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.scales)

    def forward(self, x: Tensor, gated: bool = False) -> Tensor:
        if self.bias is not None:
            y = (
                packed_linear(x, self.matrix) + self.bias
                if self.format
                else F.linear(x, self.weight, self.bias)
            )
            return silu_gate(y) if gated else y
        if self.format:
            return packed_linear(x, self.matrix, gated)
        if is_narrow(self.weight) and not gated:
            return narrow_linear(x, self.weight)
        return linear(x, self.weight, gated)

    def stored_parts(self, path: str) -> Iterator[tuple[str, Matrix, Tensor | None]]:
        """Each part's name in a checkpoint, with its share of the matrix and of the bias."""
        parent, start, matrix = path[: path.rfind(".") + 1], 0, self.matrix
        for name, rows in ({parent + k: v for k, v in self.parts.items()} or {path: matrix.rows}).items():
            yield (
                name,
                matrix.part(start, rows),
                None if self.bias is None else self.bias[start : start + rows],
            )
            start += rows


class GatedMLP(nn.Module):
    def __init__(self, hidden: int, width: int, bias: bool = False, packing: Packing | None = None) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden, {"gate_proj": width, "up_proj": width}, bias, packing)
        self.down_proj = Linear(width, hidden, bias, packing)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, gated=True))

"""Projections, and the gated MLP made of them."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arc.kernels.linear import linear, silu_gate


class Linear(nn.Module):
    """Given named `outputs`, it stacks those siblings of a checkpoint and computes them in one product."""

    def __init__(self, inputs: int, outputs: int | Mapping[str, int], bias: bool = False) -> None:
        super().__init__()
        self.parts = {} if isinstance(outputs, int) else dict(outputs)
        rows = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = nn.Parameter(torch.empty(rows, inputs))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None

    def forward(self, x: Tensor, gated: bool = False) -> Tensor:
        if self.bias is None:
            return linear(x, self.weight, gated)
        y = F.linear(x, self.weight, self.bias)
        return silu_gate(y) if gated else y


class GatedMLP(nn.Module):
    def __init__(self, hidden: int, width: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden, {"gate_proj": width, "up_proj": width}, bias)
        self.down_proj = Linear(width, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, gated=True))

"""What V4 computes in float32 whatever the model's dtype: pooling, routing, scores and stream mixing."""

import torch
from torch import Tensor, nn


def wide_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, with its float32 sums unrounded."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b.T, out_dtype=torch.float32)
    return a.float() @ b.float().T

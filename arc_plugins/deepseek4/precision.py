"""What V4 computes in float32 whatever the model's dtype: pooling, routing, scores and stream mixing."""

import torch
from torch import Tensor, nn


def wide_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` of two matrices or two stacks of them, with its float32 sums unrounded."""
    if a.is_cuda and a.dtype != torch.float32 and b.numel():
        return (torch.mm if a.dim() == 2 else torch.bmm)(a, b.mT, out_dtype=torch.float32)
    return a.float() @ b.float().mT


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """RMS normalisation with no weight, in float32."""
    return torch.rms_norm(x.float(), x.shape[-1:], eps=eps)

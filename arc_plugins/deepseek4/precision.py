"""What V4 computes in float32 whatever the model's dtype: pooling, routing, scores and stream mixing."""

import torch
from torch import Tensor, nn

from arc.plugins.kernels import narrow_linear


def fp32_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    return narrow_linear(x, weight, unrounded=True)

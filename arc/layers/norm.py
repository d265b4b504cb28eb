"""RMS normalisation."""

import torch
from torch import Tensor, nn

from arc.kernels.gemm.fp8_inputs import Fp8Inputs
from arc.kernels.norm import add_rms_norm, add_rms_norm_fp8
from arc.layers.linear import Linear


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds a sublayer's output to the residual stream; returns the stream's norm, and the stream."""
        return add_rms_norm(x, residual, self.weight, self.eps)

    def feeding(
        self, projection: Linear | None, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor | Fp8Inputs, Tensor]:
        """As `forward`. If the norm's only reader takes FP8 inputs, the same kernel rounds them."""
        if projection and (group := projection.matrix.input_group):
            return add_rms_norm_fp8(x, residual, self.weight, self.eps, group)
        return self(x, residual)

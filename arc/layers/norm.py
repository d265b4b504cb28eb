"""RMS normalisation."""

from functools import cached_property

import torch
from torch import Tensor, nn

from arc.kernels.formats.fp8_inputs import Fp8Inputs
from arc.kernels.norm import add_rms_norm, add_rms_norm_fp8
from arc.layers.linear import Linear


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    @property
    def gain(self) -> Tensor:
        """What the normalised values are multiplied by."""
        return self.weight

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds a sublayer's output to the residual stream; returns the stream's norm, and the stream."""
        return add_rms_norm(x, residual, self.gain, self.eps)

    def feeding(
        self, projection: Linear | None, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor | Fp8Inputs, Tensor]:
        """As `forward`. If the projection that reads the norm takes FP8 inputs, the same kernel rounds them.

        Nothing else may read it, except that experts have a router, which takes it `unrounded`.
        """
        if projection and (group := projection.input_group):
            return add_rms_norm_fp8(x, residual, self.gain, self.eps, group, keep=projection.role == "expert")
        return self(x, residual)


class ZeroCentredRMSNorm(RMSNorm):
    """Multiplies by 1 + weight. That sum is kept in float32, since 16 bits would lose a small weight."""

    @cached_property
    def gain(self) -> Tensor:
        return 1 + self.weight.float()

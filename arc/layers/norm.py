"""RMS normalisation."""

import torch
from torch import Tensor, nn

from arc.kernels.norm import add_rms_norm


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds a sublayer's output to the residual stream; returns the stream's norm, and the stream."""
        return add_rms_norm(x, residual, self.weight, self.eps)

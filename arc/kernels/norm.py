"""RMS normalisation, fused with the residual addition before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x32 = x.float()
    return (x32 * torch.rsqrt(x32.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    total = x if residual is None else x + residual
    return rms_norm(total, weight, eps), total


@triton.jit
def _add_rms_norm(
    X: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, Out: tl.tensor, Total: tl.tensor, eps: float,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))
    mask = channel < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + channel
    weight = tl.load(Weight + channel, mask).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    x = tl.load(X + offsets, mask, 0.0)
    if Residual is not None:
        x = (x.to(tl.float32) + tl.load(Residual + offsets, mask, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(Total + offsets, x, mask)
    x = x.to(tl.float32)
    tl.store(Out + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, mask)


@kernel_for(add_rms_norm_reference)
def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    out = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    num_warps = 8 if width > 1024 else 4
    _add_rms_norm[(tokens,)](
        x, residual, weight, out, total, eps, width, num_warps=num_warps, launch_pdl=dependent_launch()
    )
    return out, total

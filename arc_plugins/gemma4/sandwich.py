"""All that lies between two sublayers, as one float32 kernel with a program per token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.plugins.kernels import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait, rms_norm


def sandwich_reference(
    x: Tensor, post_norm: Tensor, stream: Tensor, scalar: Tensor | None, pre_norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Adds the norm of a sublayer's output to the stream, and scales that. Returns its norm, and it."""
    total = stream + rms_norm(x.float(), post_norm, eps)
    if scalar is not None:
        total = total * scalar
    return rms_norm(total, pre_norm, eps).to(x.dtype), total.to(x.dtype)


@triton.jit
def _sandwich(
    X: tl.tensor, PostNorm: tl.tensor, Stream: tl.tensor, Scalar: tl.tensor, PreNorm: tl.tensor,
    Normed: tl.tensor, Total: tl.tensor, eps: float, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))
    mask, offsets = channel < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + channel
    post_norm, pre_norm = tl.load(PostNorm + channel, mask, 0.0), tl.load(PreNorm + channel, mask, 0.0)
    if Scalar is not None:
        scalar = tl.load(Scalar).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    x = tl.load(X + offsets, mask, 0.0).to(tl.float32)
    total = tl.load(Stream + offsets, mask, 0.0).to(tl.float32)
    total += x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * post_norm
    if Scalar is not None:
        total *= scalar
    tl.store(Total + offsets, total, mask)
    tl.store(Normed + offsets, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * pre_norm, mask)


@kernel_for(sandwich_reference)
def sandwich(
    x: Tensor, post_norm: Tensor, stream: Tensor, scalar: Tensor | None, pre_norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    outs = torch.empty_like(x), torch.empty_like(x)
    _sandwich[(len(x),)](
        x, post_norm, stream, scalar, pre_norm, *outs, eps, x.shape[1],
        num_warps=8, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return outs

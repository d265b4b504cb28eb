"""RMS normalisation, fused with the residual addition before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_relay, pdl_wait
from arc.kernels.formats.fp8_inputs import Fp8Inputs, round_inputs_reference, store_rounded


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
    X: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, Out: tl.tensor, Codes: tl.tensor, Scales: tl.tensor,
    Total: tl.tensor, eps: float, WIDTH: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, triton.next_power_of_2(WIDTH))
    mask = channel < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + channel
    weight = tl.load(Weight + channel, mask, 0.0).to(tl.float32)
    if Codes is not None and GROUP < WIDTH:  # `skinny_fp8` may follow
        pdl_relay(tl.num_programs(0))
    else:
        pdl_wait()
        pdl_launch_dependents()
    x = tl.load(X + offsets, mask, 0.0)
    if Residual is not None:
        x = (x.to(tl.float32) + tl.load(Residual + offsets, mask, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(Total + offsets, x, mask)
    x = x.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if Out is not None:
        tl.store(Out + offsets, x, mask)
    if Codes is not None:
        store_rounded(Codes, Scales, x.to(X.dtype.element_ty), 0, WIDTH, GROUP)


def _launch(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor | None,
    codes: Tensor | None = None, scales: Tensor | None = None, group: int | None = None,
) -> Tensor:  # fmt: skip
    tokens, width = x.shape
    total = x if residual is None else torch.empty_like(x)
    _add_rms_norm[(tokens,)](
        x, residual, weight, out, codes, scales, total, eps, width, group,
        num_warps=8 if width > 1024 else 4, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return total


@kernel_for(add_rms_norm_reference)
def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x)
    return out, _launch(x, residual, weight, eps, out)


def add_rms_norm_fp8_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, group: int, keep: bool = False
) -> tuple[Fp8Inputs, Tensor]:
    """As `add_rms_norm`, with the norm rounded by `round_inputs`. With `keep`, it has its `source`."""
    out, total = add_rms_norm_reference(x, residual, weight, eps)
    return round_inputs_reference(out, group)._replace(source=out if keep else None), total


@kernel_for(add_rms_norm_fp8_reference)
def add_rms_norm_fp8(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, group: int, keep: bool = False
) -> tuple[Fp8Inputs, Tensor]:
    out = Fp8Inputs.empty(x, x.shape[1], group)._replace(source=torch.empty_like(x) if keep else None)
    return out, _launch(x, residual, weight, eps, out.source, out.codes, out.scales, group)

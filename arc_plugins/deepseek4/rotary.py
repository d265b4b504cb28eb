"""V4's rotary embedding: adjacent pairs of a vector's last channels. The norm before it is fused in."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.plugins.kernels import (
    Fp8Inputs,
    dependent_launch,
    kernel_for,
    pdl_relay,
    round_inputs,
    store_rounded,
)
from arc.plugins.layers import Linear, Tokens, rotary_cos_sin
from arc_plugins.deepseek4.config import V4Config

GROUP = tl.constexpr(128)  # of the inputs that share a scale in FP8


class Norm(NamedTuple):
    eps: float
    weight: Tensor | None = None


def cos_sin_of(tokens: Tokens, config: V4Config, ratio: int, stride: int = 1) -> Tensor:
    """Cosines and sines [closing tokens, pairs, 2] for a layer of this ratio, at each block's start."""
    rotary = config.compressed_rotary if ratio else config.plain_rotary

    def compute() -> Tensor:
        starts = tokens.closing(stride).positions - (stride - 1)
        return rotary_cos_sin(starts, rotary, config.qk_rope_head_dim)

    return tokens.once((rotary, stride), compute)


def apply_rope_reference(
    x: Tensor, cos_sin: Tensor | None, norm: Norm | None = None, inverse: bool = False
) -> Tensor:
    """Applies the norm and RoPE to [tokens, (heads,) dim], which may be some columns of a wider tensor."""
    x32 = x.float()
    if norm:
        x32 = torch.rms_norm(x32, x.shape[-1:], eps=norm.eps) * (1 if norm.weight is None else norm.weight)
    if cos_sin is not None:
        kept, pairs = x32.tensor_split([-2 * cos_sin.shape[1]], -1)
        freqs_cis = torch.view_as_complex(cos_sin).view(len(x), *[1] * (x.dim() - 2), cos_sin.shape[1])
        pairs = torch.view_as_complex(pairs.unflatten(-1, (-1, 2)).clone())
        rotated = pairs * (freqs_cis.conj() if inverse else freqs_cis)
        x32 = torch.cat([kept, torch.view_as_real(rotated).flatten(-2)], -1)
    return x32.to(x.dtype).contiguous()


@triton.jit
def _pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd channels."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _apply_rope(
    X: tl.tensor, CosSin: tl.tensor, Weight: tl.tensor, Out: tl.tensor, Scales: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, EPS: tl.constexpr,
    SIGN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    PADDED: tl.constexpr = triton.next_power_of_2(DIM)
    channel = tl.broadcast_to(tl.arange(0, PADDED)[None, :], BLOCK, PADDED)  # so all loads have one layout
    mask, is_rotary = channel < DIM, (channel < DIM) & (channel >= DIM - ROTARY_DIM)
    if Weight is not None:
        weight = tl.load(Weight + channel, mask, 0.0).to(tl.float32)
    if CosSin is not None:
        cos, sin = _pairs(tl.load(CosSin + (token + 1) * ROTARY_DIM - DIM + channel, is_rotary, 0.0))
    pdl_relay(tl.num_programs(0))
    x, inv_rms = tl.load(X + token * STRIDE + head * DIM + channel, mask, 0.0).to(tl.float32), 1.0
    if EPS is not None:
        inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS)
    if Weight is not None:
        x *= weight
    if CosSin is not None:
        even, odd = _pairs(x)
        rotated = tl.join(tl.fma(even, cos, -SIGN * sin * odd), tl.fma(odd, cos, SIGN * sin * even))
        x = tl.where(is_rotary, tl.reshape(rotated, x.shape), x)
    if Scales is None:
        tl.store(Out + (token * HEADS + head) * DIM + channel, x * inv_rms, mask)
    else:
        flat = tl.reshape(x * inv_rms, (BLOCK * DIM,)).to(X.dtype.element_ty)
        store_rounded(Out, Scales, flat, tl.program_id(1) * BLOCK * DIM, HEADS * DIM, GROUP)


def _launch(
    x: Tensor,
    cos_sin: Tensor | None,
    norm: Norm | None,
    inverse: bool,
    out: Tensor,
    scales: Tensor | None = None,
) -> None:
    heads, (eps, weight) = x.shape[1] if x.dim() == 3 else 1, norm or (None, None)
    block = min(4, heads & -heads)
    _apply_rope[len(x), heads // block](
        x, cos_sin, weight, out, scales, x.stride(0), heads, x.shape[-1],
        0 if cos_sin is None else 2 * cos_sin.shape[1], eps, -1 if inverse else 1, block,
        launch_pdl=dependent_launch(),
    )  # fmt: skip


@kernel_for(apply_rope_reference)
def apply_rope(x: Tensor, cos_sin: Tensor | None, norm: Norm | None = None, inverse: bool = False) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(x, cos_sin, norm, inverse, out)
    return out


def apply_rope_fp8_reference(
    x: Tensor, cos_sin: Tensor | None, norm: Norm | None, inverse: bool
) -> Fp8Inputs:
    """As `apply_rope`, flattened and then rounded by `round_inputs`."""
    return round_inputs.reference(apply_rope_reference(x, cos_sin, norm, inverse).flatten(1), GROUP.value)


@kernel_for(apply_rope_fp8_reference)
def apply_rope_fp8(x: Tensor, cos_sin: Tensor | None, norm: Norm | None, inverse: bool) -> Fp8Inputs:
    out = Fp8Inputs.empty(x, x.shape[1:].numel(), GROUP.value)
    _launch(x, cos_sin, norm, inverse, out.codes, out.scales)
    return out


def rope_feeding(
    readers: Iterable[Linear],
    x: Tensor,
    cos_sin: Tensor | None,
    norm: Norm | None = None,
    inverse: bool = False,
) -> Tensor | Fp8Inputs:
    """As `apply_rope`, flattened. If all its readers take FP8 in groups, the same kernel rounds it."""
    fills_groups = x.shape[-1] >= GROUP.value and x.shape[-1].bit_count() == 1
    if fills_groups and all(each.input_group == GROUP.value < each.inputs for each in readers):
        return apply_rope_fp8(x, cos_sin, norm, inverse)
    return apply_rope(x, cos_sin, norm, inverse).flatten(1)

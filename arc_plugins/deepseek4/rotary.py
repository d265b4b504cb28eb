"""V4's rotary embedding: adjacent pairs of a vector's last channels. The norm before it is fused in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.cache.tokens import Tokens
from arc.kernels.dispatch import await_inputs, dependent_launch, kernel_for, release_next
from arc.layers.rotary import rotary_turns
from arc_plugins.deepseek4.config import V4Config


class Norm(NamedTuple):
    eps: float
    weight: Tensor | None = None


def turns_of(tokens: Tokens, config: V4Config, ratio: int, stride: int = 1) -> Tensor:
    """Cosines and sines [closing tokens, pairs, 2] for a layer of this ratio, at each group's start."""
    rotary = config.compressed_rotary if ratio else config.plain_rotary

    def compute() -> Tensor:
        return rotary_turns(tokens.closing(stride).positions - (stride - 1), rotary, config.qk_rope_head_dim)

    return tokens.once((rotary, stride), compute)


def turn_reference(x: Tensor, turns: Tensor | None, norm: Norm | None = None, back: bool = False) -> Tensor:
    """`x` is [tokens, dim] or [tokens, heads, dim], and may be some columns of a wider tensor."""
    wide = x.float()
    if norm:
        wide = torch.rms_norm(wide, x.shape[-1:], eps=norm.eps) * (1 if norm.weight is None else norm.weight)
    if turns is not None:
        kept, pairs = wide.tensor_split([-2 * turns.shape[1]], -1)
        by = torch.view_as_complex(turns).view(len(x), *[1] * (x.dim() - 2), turns.shape[1])
        turned = torch.view_as_complex(pairs.unflatten(-1, (-1, 2)).clone()) * (by.conj() if back else by)
        wide = torch.cat([kept, torch.view_as_real(turned).flatten(-2)], -1)
    return wide.to(x.dtype).contiguous()


@triton.jit
def _turn(
    X: tl.tensor, Turns: tl.tensor, Weight: tl.tensor, Out: tl.tensor, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, EPS: tl.constexpr, SIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    Head, live = X + token * STRIDE + head * DIM, channel < DIM
    await_inputs()
    release_next()
    x, size = tl.load(Head + channel, live, 0.0).to(tl.float32), 1.0
    if EPS is not None:
        size = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS)
    if Weight is not None:
        x *= tl.load(Weight + channel, live).to(tl.float32)
    if Turns is not None:
        turned, Angle = (
            live & (channel >= DIM - TURNED),
            Turns + token * TURNED + (channel - DIM + TURNED & -2),
        )
        partner = tl.load(Head + (channel ^ 1), turned, 0.0).to(tl.float32)
        if Weight is not None:
            partner *= tl.load(Weight + (channel ^ 1), turned, 0.0).to(tl.float32)
        sine = tl.load(Angle + 1, turned, 0.0) * tl.where(channel % 2 == 0, -SIGN, SIGN)
        x = x * tl.load(Angle, turned, 1.0) + partner * sine
    tl.store(Out + (token * HEADS + head) * DIM + channel, x * size, live)


@kernel_for(turn_reference)
def turn(x: Tensor, turns: Tensor | None, norm: Norm | None = None, back: bool = False) -> Tensor:
    out, heads = x.new_empty(x.shape), x.shape[1] if x.dim() == 3 else 1
    (eps, weight), block = norm or (None, None), min(4, heads & -heads)
    _turn[len(x), heads // block](
        x, turns, weight, out, x.stride(0), heads, x.shape[-1], 0 if turns is None else 2 * turns.shape[1],
        eps, -1 if back else 1, block, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

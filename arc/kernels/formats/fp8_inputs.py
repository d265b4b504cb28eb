"""A GEMM's inputs rounded to e4m3, for the FP8 tensor cores. Each token has scales of its own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention import slots
from arc.kernels.dispatch import (
    dependent_launch,
    kernel_for,
    pdl_launch_dependents,
    pdl_relay,
    pdl_wait,
)
from arc.kernels.gemm.activation import silu_gate, silu_gate_reference, swiglu

E4M3_MAX = tl.constexpr(448.0)
LEAST_SCALE = tl.constexpr(1e-30)  # so that zeros stay zeros


class Fp8Inputs(NamedTuple):
    codes: Tensor  # uint8 [tokens, inputs]
    scales: Tensor  # float32 [groups, tokens], the order that cuBLAS reads
    dtype: torch.dtype  # of what was rounded, and so of the GEMM's result
    source: Tensor | None = None  # what was rounded, if something else reads that: see `unrounded`

    @classmethod
    def empty(cls, x: Tensor, inputs: int, group: int) -> "Fp8Inputs":
        codes = x.new_empty(len(x), inputs, dtype=torch.uint8)
        return cls(codes, x.new_empty(inputs // group, len(x), dtype=torch.float32), x.dtype)

    def split(self, inputs: int) -> list["Fp8Inputs"]:
        """Cuts it into parts of so many inputs, which must be whole groups."""
        parts = self.codes.split(inputs, 1)
        return [
            Fp8Inputs(*each, self.dtype) for each in zip(parts, self.scales.chunk(len(parts)), strict=True)
        ]

    def widen(self) -> Tensor:
        groups = slots.widen(self.codes, torch.float32).unflatten(1, (len(self.scales), -1))
        return (groups * self.scales.T[..., None]).flatten(1)


def unrounded(x: Tensor | Fp8Inputs) -> Tensor:
    """The input of a mixture, as its router reads it."""
    source = x.source if isinstance(x, Fp8Inputs) else x
    assert source is not None
    return source


def round_inputs_reference(
    x: Tensor, group: int, gated: bool = False, limit: float | None = None
) -> Fp8Inputs:
    """Rounds `x`, or if `gated` its SwiGLU, with a scale for each `group` of a token's channels."""
    groups = (silu_gate_reference(x, limit) if gated else x).float().unflatten(1, (-1, group))
    scales = groups.abs().amax(2) * (1 / E4M3_MAX.value) + LEAST_SCALE.value
    codes = slots.narrow(groups * scales.reciprocal()[..., None], torch.uint8)
    return Fp8Inputs(codes.flatten(1), scales.T.contiguous(), x.dtype)


@triton.jit
def store_rounded(
    Codes: tl.tensor, Scales: tl.tensor, x: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds the program's token's channels from `first` on. Beyond WIDTH, `x` is zero."""
    BLOCK: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = 1 if GROUP == WIDTH else BLOCK // GROUP
    token, groups = tl.program_id(0).to(tl.int64), tl.reshape(x.to(tl.float32), (GROUPS, BLOCK // GROUPS))
    # Compared as integers, a NaN is the largest: it reaches the scale, and so the logits.
    largest = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scales = largest * (1 / E4M3_MAX) + LEAST_SCALE
    channel, group = first + tl.arange(0, BLOCK), first // GROUP + tl.arange(0, GROUPS)
    scaled = tl.reshape(groups * tl.div_rn(1.0, scales)[:, None], (BLOCK,))
    slots.store(Codes + token * WIDTH + channel, scaled, channel < WIDTH)
    tl.store(Scales + group * tl.num_programs(0) + token, scales, group < WIDTH // GROUP)


@triton.jit
def _round_inputs(
    X: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    GATED: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(1) * BLOCK
    channel = first + tl.arange(0, BLOCK)
    X += tl.program_id(0).to(tl.int64) * (1 + GATED) * WIDTH + channel
    if GROUP < WIDTH and not GATED:  # `skinny_fp8` may follow
        pdl_relay(tl.num_programs(0))
    else:
        pdl_wait()
        pdl_launch_dependents()
    x = tl.load(X, channel < WIDTH, 0.0)
    if GATED:
        x = swiglu(x, tl.load(X + WIDTH, channel < WIDTH, 0.0), x.dtype, LIMIT).to(x.dtype)
    store_rounded(Codes, Scales, x, first, WIDTH, GROUP)


@kernel_for(round_inputs_reference)
def round_inputs(x: Tensor, group: int, gated: bool = False, limit: float | None = None) -> Fp8Inputs:
    width = x.shape[1] // (1 + gated)
    out = Fp8Inputs.empty(x, width, group)
    block = triton.next_power_of_2(width if group == width else min(width, 2048))
    _round_inputs[len(x), triton.cdiv(width, block)](
        x.contiguous(), out.codes, out.scales, width, group, gated, limit, block,
        num_warps=min(16, max(4, block // 1024)), launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out


def gated_inputs(y: Tensor, group: int | None, limit: float | None = None) -> Tensor | Fp8Inputs:
    """The SwiGLU of `y`, as the inputs of a matrix with this `input_group`."""
    return round_inputs(y, group, True, limit) if group else silu_gate(y, limit)

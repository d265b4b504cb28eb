"""Matrix products. A few tokens stream the weights through a Triton kernel; many go to cuBLAS."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import await_inputs, dependent_launch, kernel_for, release_next

SKINNY_TOKENS = 64


class Tiling(NamedTuple):
    tokens: int
    rows: int  # of the weight, per program
    depth: int
    stages: int
    warps: int = 4
    prefetch: int = 256  # columns of each row
    swap: bool = False
    early: bool = True


def _tiling(tokens: int, rows: int, width: int) -> Tiling | None:
    if tokens > SKINNY_TOKENS:
        return None
    block = max(16, triton.next_power_of_2(tokens))
    return Tiling(block, 32, 256, 4) if rows <= 8192 else Tiling(block, 64, 128, 3)


def linear_reference(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    """`x @ weight.T`. A gated weight stacks a gate on an up projection, and gives silu(gate) * up."""
    y = F.linear(x, weight)
    return silu_gate_reference(y) if gated else y


@triton.jit
def _silu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["tokens"])
def _skinny_linear(
    X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, tokens: int,
    OUT: tl.constexpr, IN: tl.constexpr, GATED: tl.constexpr, TOKENS: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, PREFETCH: tl.constexpr, SWAP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, k = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, DEPTH)[None, :]
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if GATED:  # each gate row beside its up row, so that one thread ends up with both sums
        row = row // 2 + row % 2 * OUT
    Rows = Weight + row[:, None].to(tl.int64) * IN
    if PREFETCH:  # weights do not depend on the kernel ahead, so they can stream while it ends
        Lines = Rows + tl.arange(0, PREFETCH // 64)[None, :] * 64 % IN
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [Lines], tl.int32, False, 1
        )
    await_inputs()
    if EARLY and not GATED:
        release_next()
    sums = tl.zeros([ROWS, TOKENS] if SWAP else [TOKENS, ROWS], tl.float32)
    for start in range(0, IN, DEPTH):
        x = tl.load(X + token * IN + start + k, token < tokens, 0.0)
        w = tl.load(Rows + start + k)
        sums = tl.dot(w, tl.trans(x), sums) if SWAP else tl.dot(x, tl.trans(w), sums)
    if SWAP:
        sums = tl.trans(sums)
    # Released any sooner, the next product's programs would crowd onto the few free multiprocessors.
    release_next()
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (TOKENS, ROWS // 2, 2)))
        sums = _silu_gate(gate, up)
    column = tl.program_id(1) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    tl.store(Out + token * OUT + column, sums, token < tokens)


@kernel_for(linear_reference)
def linear(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    (tokens, width), rows = x.shape, len(weight)
    tiling = _tiling(tokens, rows, width)
    if not tiling or x.dtype == torch.float32 or rows % tiling.rows or width % 64:
        y = F.linear(x, weight)
        return silu_gate(y) if gated else y
    out = x.new_empty(tokens, rows // 2 if gated else rows)
    depth = min(tiling.depth, width & -width)
    _skinny_linear[triton.cdiv(tokens, tiling.tokens), rows // tiling.rows](
        x, weight, out, tokens, out.shape[1], width, gated, tiling.tokens,
        tiling.rows, depth, tiling.prefetch * dependent_launch(), tiling.swap, tiling.early,
        num_stages=tiling.stages, num_warps=tiling.warps, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out


def silu_gate_reference(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@triton.jit
def _silu_gate_rows(X: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, Gate = channel < WIDTH, X + token * 2 * WIDTH + channel
    await_inputs()
    release_next()
    gate, up = tl.load(Gate, live).to(tl.float32), tl.load(Gate + WIDTH, live).to(tl.float32)
    tl.store(Out + token * WIDTH + channel, _silu_gate(gate, up), live)


@kernel_for(silu_gate_reference)
def silu_gate(x: Tensor) -> Tensor:
    tokens, width, block = len(x), x.shape[1] // 2, 2048
    out = x.new_empty(tokens, width)
    _silu_gate_rows[tokens, triton.cdiv(width, block)](x, out, width, block, launch_pdl=dependent_launch())
    return out

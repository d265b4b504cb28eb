"""Linears with plain weights. A few tokens stream the weights through a Triton kernel; many go to cuBLAS."""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait, prefetch

SKINNY_TOKENS = 32
PREFETCH = tl.constexpr(128)  # columns of each row; more got in the way of the kernel ahead


@functools.cache
def _tiling(rows: int) -> tuple[int, int, int]:
    """Chooses (block_n, block_k, num_stages) for a weight with this many rows."""
    if not cuda_capability_geq(9, 0) or cuda_capability_geq(12, 0):
        return 32, 128, 4  # deeper queues need more shared memory than many of these GPUs have
    if rows > 8192:  # several programs share a multiprocessor, and hide each other's waits
        return 64, 128, 3
    if rows >= 4096:
        return 64, 128, 7
    return (32 if rows >= 2048 else 16), 256, 5


def linear_reference(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    """`x @ weight.T`. A gated weight stacks a gate on an up projection, and gives silu(gate) * up."""
    y = F.linear(x, weight)
    return silu_gate_reference(y) if gated else y


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["tokens"])
def _skinny_linear(
    X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, tokens: int, N: tl.constexpr, K: tl.constexpr,
    GATED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    token, k = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)[None, :]
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:  # each gate row beside its up row, so that one program has both sums
        row = row // 2 + row % 2 * N
    Rows = Weight + row[:, None].to(tl.int64) * K
    prefetch(Rows + tl.arange(0, PREFETCH // 64)[None, :] * 64 % K)
    pdl_wait()
    # A gated GEMM is followed by another GEMM, whose programs would crowd onto the few free
    # multiprocessors if they were released now.
    if not GATED:
        pdl_launch_dependents()
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, K, BLOCK_K):
        x = tl.load(X + token * K + start + k, token < tokens, 0.0)
        acc = tl.dot(tl.load(Rows + start + k), tl.trans(x), acc)
    out = tl.trans(acc)
    if GATED:
        pdl_launch_dependents()
        gate, up = tl.split(tl.reshape(out, (BLOCK_M, BLOCK_N // 2, 2)))
        out = swiglu(gate, up, None)
    column = tl.program_id(0) * out.shape[1] + tl.arange(0, out.shape[1])[None, :]
    tl.store(Out + token * N + column, out, token < tokens)


@kernel_for(linear_reference)
def linear(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    tokens, width = x.shape
    rows = len(weight)
    if tokens > SKINNY_TOKENS or x.dtype == torch.float32 or rows % 64 or width % 64:
        y = F.linear(x, weight)
        return silu_gate(y) if gated else y
    out = x.new_empty(tokens, rows // 2 if gated else rows)
    block_n, block_k, num_stages = _tiling(rows)
    _skinny_linear[(rows // block_n,)](
        x, weight, out, tokens, out.shape[1], width, gated, max(16, triton.next_power_of_2(tokens)), block_n,
        min(block_k, width & -width), num_stages=num_stages, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out


def silu_gate_reference(x: Tensor, limit: float | None = None) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (F.silu(gate) * up).to(x.dtype)


@triton.jit
def _silu_gate(
    X: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, Gate = channel < WIDTH, X + token * 2 * WIDTH + channel
    pdl_wait()
    pdl_launch_dependents()
    gate, up = tl.load(Gate, mask).to(tl.float32), tl.load(Gate + WIDTH, mask).to(tl.float32)
    tl.store(Out + token * WIDTH + channel, swiglu(gate, up, LIMIT), mask)


@kernel_for(silu_gate_reference)
def silu_gate(x: Tensor, limit: float | None = None) -> Tensor:
    tokens, width, block = len(x), x.shape[1] // 2, 2048
    out = x.new_empty(tokens, width)
    _silu_gate[tokens, triton.cdiv(width, block)](x, out, width, limit, block, launch_pdl=dependent_launch())
    return out

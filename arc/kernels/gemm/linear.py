"""Linears with plain weights. At every size a token's sum runs along K in order, which fixes its bits."""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import (
    dependent_launch,
    has_large_shared_memory,
    kernel_for,
    pdl_launch_dependents,
    pdl_wait,
    prefetch,
)
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm import cublas
from arc.kernels.gemm.activation import silu_gate, silu_gate_reference, swiglu
from arc.kernels.gemm.cpu import matmul_reference
from arc.kernels.gemm.gemm import dense_gemm

SKINNY_TOKENS = 32


@functools.cache
def _tiling(rows: int, width: int) -> tuple[int, int, int]:
    """Chooses (block_n, block_k, num_stages) for a weight of this shape."""
    if not has_large_shared_memory():
        return 32, 128, 4
    if rows > 8192:  # several programs share a multiprocessor, and hide each other's waits
        return 64, 128, 3
    if rows >= 4096:
        return 64, 128, 7
    if rows >= 2048:
        return 32, 256, 5
    return (16, 1024, 3) if width % 1024 == 0 else (16, 256, 5)


def linear_reference(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    """`x @ weight.T`. A gated weight stacks a gate on an up projection, and gives silu(gate) * up."""
    y = matmul_reference(x, weight)
    return silu_gate_reference(y) if gated else y


@SlowToCompile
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
    # Only the first iteration's weights: more get in the way of the kernel ahead.
    prefetch(Rows + tl.arange(0, BLOCK_K // 64)[None, :] * 64)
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
        out = swiglu(gate, up, X.dtype.element_ty, None)
    column = tl.program_id(0) * out.shape[1] + tl.arange(0, out.shape[1])[None, :]
    tl.store(Out + token * N + column, out, token < tokens)


@kernel_for(linear_reference)
def linear(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    tokens, width = x.shape
    rows = len(weight)
    if cublas.serves(cublas.Product(tokens, rows, width, x.dtype)):
        y = F.linear(x, weight)
        return silu_gate(y) if gated else y
    x = x.contiguous()
    if tokens > SKINNY_TOKENS or x.dtype == torch.float32 or rows % 64 or width % 64:
        return dense_gemm(x, Matrix(weight), segments=1, gated=gated)
    out = x.new_empty(tokens, rows // 2 if gated else rows)
    block_n, block_k, num_stages = _tiling(rows, width)
    _skinny_linear[(rows // block_n,)](
        x, weight, out, tokens, out.shape[1], width, gated, max(16, triton.next_power_of_2(tokens)), block_n,
        min(block_k, width & -width), num_stages=num_stages, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

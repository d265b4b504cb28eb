"""Linears with far fewer outputs than inputs, whose rows alone would leave most of a GPU idle."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait
from arc.kernels.gemm.gemm import Tiling, gemm
from arc.kernels.gemm.linear import SKINNY_TOKENS
from arc.kernels.gemm.weight_layout import Matrix

MAX_OUTPUTS = 1024  # up to here, each output gets a program of its own


def is_narrow(weight: Tensor) -> bool:
    return 4 * len(weight) <= weight.shape[1]


def narrow_linear_reference(x: Tensor, weight: Tensor, unrounded: bool = False) -> Tensor:
    """Computes `x @ weight.T`, in float32 if `unrounded`."""
    return F.linear(x.float(), weight.float()) if unrounded else F.linear(x, weight)


@triton.jit
def _narrow_linear(X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, K: tl.constexpr) -> None:
    row, token, k = tl.program_id(0), tl.program_id(1), tl.arange(0, triton.next_power_of_2(K))
    weight = tl.load(Weight + row * K + k, k < K, 0.0).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    x = tl.load(X + token * K + k, k < K, 0.0).to(tl.float32)
    tl.store(Out + token * tl.num_programs(0) + row, tl.sum(x * weight))


@kernel_for(narrow_linear_reference)
def narrow_linear(x: Tensor, weight: Tensor, unrounded: bool = False) -> Tensor:
    x = x.contiguous()
    tokens, (rows, inputs) = len(x), weight.shape
    dtype = torch.float32 if unrounded else x.dtype
    if tokens * rows <= MAX_OUTPUTS and rows <= 256:  # as in a router, where all the time is latency
        out = x.new_empty(tokens, rows, dtype=dtype)
        warps = min(max(triton.next_power_of_2(inputs) // 1024, 1), 16)
        _narrow_linear[rows, tokens](x, weight, out, inputs, num_warps=warps, launch_pdl=dependent_launch())
        return out
    if tokens <= SKINNY_TOKENS and x.dtype != torch.float32:
        tiling = Tiling(16 if tokens <= 16 else 32, 64, 4).with_split_k(tokens, rows, inputs)
        return gemm(x, Matrix(weight), tiling, dtype=dtype)
    if x.is_cuda and dtype != x.dtype:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return narrow_linear_reference(x, weight, unrounded)

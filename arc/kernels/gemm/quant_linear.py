"""Linears with a quantised matrix. Activations keep their type, so no GPU needs FP8 arithmetic."""

import torch
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.gemm.gemm import Tiling, gemm
from arc.kernels.gemm.linear import linear, linear_reference
from arc.kernels.gemm.weight_codes import dequantise
from arc.kernels.gemm.weight_layout import Matrix, dequantise_reference

MAX_FUSED_TOKENS = 512  # beyond this, cuBLAS repays dequantising one matrix at a time into scratch


def _tiling(tokens: int, bits: int) -> Tiling:
    """Chooses the tiling that was measured fastest on an H100, in Qwen3-32B's shapes."""
    if tokens > 32:
        return Tiling(64 if tokens <= 64 else 128, 64, 3)
    if tokens > 16:
        return Tiling(32, 128, 4)
    # At 4 bits instructions are the limit, not memory, and a taller tile has fewer of them per weight.
    return Tiling(16, 128, 3, max_registers=128) if bits == 4 else Tiling(16, 64, 5)


def quant_linear_reference(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    return linear_reference(x, dequantise_reference(matrix, x.dtype), gated)


@kernel_for(quant_linear_reference)
def quant_linear(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    if len(x) > MAX_FUSED_TOKENS or x.dtype == torch.float32:
        return linear(x, dequantise(matrix, x.dtype), gated)
    return gemm(x, matrix, _tiling(len(x), matrix.bits).with_split_k(len(x), matrix.rows, x.shape[1]), gated)


def _block_diagonal(x: Tensor, weight: Tensor) -> Tensor:
    parts = x.unflatten(1, (-1, weight.shape[1])).transpose(0, 1)
    return (parts @ weight.unflatten(0, (len(parts), -1)).mT).transpose(0, 1).flatten(1).contiguous()


def diagonal_linear_reference(x: Tensor, matrix: Matrix) -> Tensor:
    """Multiplies each nth of the rows by its own nth of `x`, which is n times as wide as the matrix."""
    return _block_diagonal(x, dequantise_reference(matrix, x.dtype))


@kernel_for(diagonal_linear_reference)
def diagonal_linear(x: Tensor, matrix: Matrix) -> Tensor:
    if len(x) > MAX_FUSED_TOKENS or x.dtype == torch.float32 or not matrix.layout:
        return _block_diagonal(x, dequantise(matrix, x.dtype))
    return gemm(x, matrix, _tiling(len(x), matrix.bits).with_split_k(len(x), matrix.rows, matrix.inputs))

"""Linears with a quantised matrix. Activations keep their type, so no GPU needs FP8 arithmetic."""

import torch
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.gemm import cublas
from arc.kernels.gemm.gemm import dense_gemm, segments_of
from arc.kernels.gemm.linear import linear, linear_reference
from arc.kernels.gemm.weight_codes import dequantise
from arc.kernels.gemm.weight_layout import Matrix, dequantise_reference

MAX_FUSED_TOKENS = 512  # beyond this, cuBLAS repays dequantising one matrix at a time into scratch


def sums_as_plain(matrix: Matrix) -> bool:
    """Whether the fused kernel gives the bits of `linear` on the dequantised matrix."""
    return matrix.layout == "fp8" and segments_of(matrix) == 1


def quant_linear_reference(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    return linear_reference(x, dequantise_reference(matrix, x.dtype), gated)


@kernel_for(quant_linear_reference)
def quant_linear(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    many = len(x) > MAX_FUSED_TOKENS and cublas.serves(len(x), matrix.rows, matrix.inputs, x.dtype)
    if many and sums_as_plain(matrix):
        return linear(x, dequantise(matrix, x.dtype), gated)
    return dense_gemm(x, matrix, segments_of(matrix), gated)


def diagonal_linear_reference(x: Tensor, matrix: Matrix) -> Tensor:
    """Multiplies each nth of the rows by its own nth of `x`, which is n times as wide as the matrix."""
    parts = x.unflatten(1, (-1, matrix.inputs)).transpose(0, 1)
    weights = dequantise_reference(matrix, x.dtype).unflatten(0, (len(parts), -1))
    return (parts @ weights.mT).transpose(0, 1).flatten(1).contiguous()


@kernel_for(diagonal_linear_reference)
def diagonal_linear(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.layout:
        return dense_gemm(x, matrix, segments_of(matrix))
    parts = x.split(matrix.inputs, 1)  # a plain block need not be whole tiles
    weights = matrix.weight.chunk(len(parts))
    return torch.cat([linear(part.contiguous(), own) for part, own in zip(parts, weights, strict=True)], 1)

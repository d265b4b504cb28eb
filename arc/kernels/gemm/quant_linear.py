"""Linears with a quantised matrix. Only one with an `input_group` needs FP8 arithmetic, from sm_89."""

import torch
from torch import Tensor

from arc.kernels.dispatch import is_hopper, kernel_for
from arc.kernels.formats.fp8_inputs import Fp8Inputs, round_inputs, round_inputs_reference
from arc.kernels.formats.weight_codes import dequantise
from arc.kernels.formats.weight_layout import Matrix, dequantise_reference
from arc.kernels.gemm import cublas
from arc.kernels.gemm.activation import silu_gate, silu_gate_reference
from arc.kernels.gemm.gemm import dense_gemm, segments_of
from arc.kernels.gemm.linear import linear, linear_reference
from arc.kernels.gemm.segmented_linear import segmented_linear
from arc.types.layouts import SCALED_FIRST

MAX_FUSED_TOKENS = 512  # beyond this, cuBLAS repays dequantising one matrix at a time into scratch
MAX_FUSED_SEGMENTED_TOKENS = 1024  # and beyond this, so does `segmented_linear`


def sums_as_plain(matrix: Matrix) -> bool:
    """Whether the fused kernel sums as cuBLAS may: on FP8 inputs, or else on the dequantised matrix."""
    return bool(matrix.layout in SCALED_FIRST or matrix.input_group) and segments_of(matrix) == 1


def _can_widen(matrix: Matrix, dtype: torch.dtype) -> bool:
    """Whether `segmented_linear` can take the dequantised matrix, and then gives the fused kernel's bits."""
    return matrix.layout in SCALED_FIRST and dtype.itemsize == 2 and matrix.inputs % 8 == 0 and is_hopper()


def quant_linear_reference(x: Tensor | Fp8Inputs, matrix: Matrix, gated: bool = False) -> Tensor:
    if isinstance(x, Tensor):
        if not matrix.input_group:
            return linear_reference(x, dequantise_reference(matrix, x.dtype), gated)
        x = round_inputs_reference(x, matrix.input_group)
    y = linear_reference(x.widen(), dequantise_reference(matrix, torch.float32)).to(x.dtype)
    return silu_gate_reference(y) if gated else y


@kernel_for(quant_linear_reference)
def quant_linear(x: Tensor | Fp8Inputs, matrix: Matrix, gated: bool = False) -> Tensor:
    if isinstance(x, Tensor) and matrix.input_group:
        x = round_inputs(x, matrix.input_group)
    if isinstance(x, Fp8Inputs):
        (tokens, width), (rows, inputs) = x.codes.shape, matrix.weight.shape
        product = cublas.Product(tokens, rows, inputs, x.dtype, matrix.input_group, width // inputs)
        vendor = cublas.serves(product) and sums_as_plain(matrix)
        y = cublas.scaled_linear(x, matrix) if vendor else dense_gemm(x, matrix, segments_of(matrix))
        return silu_gate(y) if gated else y
    product = cublas.Product(len(x), matrix.rows, matrix.inputs, x.dtype)
    if len(x) > MAX_FUSED_TOKENS and cublas.serves(product) and sums_as_plain(matrix):
        return linear(x, dequantise(matrix, x.dtype), gated)
    if len(x) > MAX_FUSED_SEGMENTED_TOKENS and segments_of(matrix) > 1 and _can_widen(matrix, x.dtype):
        y = segmented_linear(x, dequantise(matrix, x.dtype), segments_of(matrix))
        return silu_gate(y) if gated else y
    return dense_gemm(x, matrix, segments_of(matrix), gated)


def diagonal_linear_reference(x: Tensor | Fp8Inputs, matrix: Matrix) -> Tensor:
    """Multiplies each nth of the rows by its own nth of `x`, which is n times as wide as the matrix."""
    parts = x.split(matrix.inputs) if isinstance(x, Fp8Inputs) else x.split(matrix.inputs, 1)
    rows = matrix.rows // len(parts)
    return torch.cat([quant_linear_reference(p, matrix.part(i * rows, rows)) for i, p in enumerate(parts)], 1)


@kernel_for(diagonal_linear_reference)
def diagonal_linear(x: Tensor | Fp8Inputs, matrix: Matrix) -> Tensor:
    if isinstance(x, Fp8Inputs) or matrix.layout == "w8a8_blocks":
        return quant_linear.launch(x, matrix)
    if matrix.in_strips:
        return dense_gemm(x, matrix, segments_of(matrix))
    parts = [part.contiguous() for part in x.split(matrix.inputs, 1)]  # these need not be whole tiles
    rows = matrix.rows // len(parts)
    pairs = [(part, matrix.part(i * rows, rows)) for i, part in enumerate(parts)]
    return torch.cat([quant_linear(x, own) if own.layout else linear(x, own.weight) for x, own in pairs], 1)

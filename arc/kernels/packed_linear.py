"""Products with a packed matrix. Activations keep their type, so no GPU needs FP8 arithmetic."""

import torch
import triton
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.linear import linear, linear_reference
from arc.kernels.product import Tiling, product
from arc.kernels.weight_formats import Matrix, expand, expand_reference

FUSED_TOKENS = 512  # beyond this, cuBLAS repays expanding one matrix at a time into scratch
PROGRAMS = 528  # how many fill the GPU


def _tiling(tokens: int, rows: int, groups: int, bits: int) -> Tiling:
    block = min(max(16, triton.next_power_of_2(tokens)), 128)
    if block == 128:
        return Tiling(block, 128, 3, warps=8)
    return Tiling(block, 64, 4, splits=max(1, min(PROGRAMS * 64 // rows, groups // 4)))


def packed_linear_reference(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    return linear_reference(x, expand_reference(matrix, x.dtype), gated)


@kernel_for(packed_linear_reference)
def packed_linear(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    if len(x) > FUSED_TOKENS or x.dtype == torch.float32:
        return linear(x, expand(matrix, x.dtype), gated)
    return product(x, matrix, _tiling(len(x), matrix.rows, matrix.weight.shape[1], matrix.bits), gated)

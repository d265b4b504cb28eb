"""Products with a packed matrix. Activations keep their type, so no GPU needs FP8 arithmetic."""

import torch
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.linear import linear, linear_reference
from arc.kernels.product import Tiling, product
from arc.kernels.weight_formats import Matrix, expand, expand_reference

FUSED_TOKENS = 512  # beyond this, cuBLAS repays expanding one matrix at a time into scratch


def _tiling(tokens: int, bits: int) -> Tiling:
    """As measured on an H100, in Qwen3-32B's shapes."""
    if tokens > 32:
        return Tiling(64 if tokens <= 64 else 128, 64, 3)
    if tokens > 16:
        return Tiling(32, 128, 4)
    # At 4 bits instructions are the limit, not memory, and a taller tile has fewer of them per weight.
    return Tiling(16, 128, 3, registers=128) if bits == 4 else Tiling(16, 64, 5)


def packed_linear_reference(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    return linear_reference(x, expand_reference(matrix, x.dtype), gated)


@kernel_for(packed_linear_reference)
def packed_linear(x: Tensor, matrix: Matrix, gated: bool = False) -> Tensor:
    if len(x) > FUSED_TOKENS or x.dtype == torch.float32:
        return linear(x, expand(matrix, x.dtype), gated)
    return product(x, matrix, _tiling(len(x), matrix.bits).filling(len(x), matrix.rows, x.shape[1]), gated)

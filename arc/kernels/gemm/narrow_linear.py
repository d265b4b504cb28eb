"""Linears with far fewer outputs than inputs, whose rows alone would leave most of a GPU idle."""

import torch
import torch.nn.functional as F
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm.cpu import matmul_reference
from arc.kernels.gemm.gemm import dense_gemm, segments_of


def is_narrow(weight: Tensor) -> bool:
    return 4 * len(weight) <= weight.shape[1]


def narrow_linear_reference(x: Tensor, weight: Tensor, unrounded: bool = False) -> Tensor:
    """Computes `x @ weight.T`, in float32 if `unrounded`."""
    return F.linear(x.float(), weight.float()) if unrounded else matmul_reference(x, weight)


@kernel_for(narrow_linear_reference)
def narrow_linear(x: Tensor, weight: Tensor, unrounded: bool = False) -> Tensor:
    matrix = Matrix(weight)
    return dense_gemm(x.contiguous(), matrix, segments_of(matrix), dtype=torch.float32 if unrounded else None)

"""The torch references' matrix product, which stays usable in 16 bits on any processor."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_TOKENS = 4  # up to here reading the weights is the limit, and widening them only adds to it
WIDENED_ROWS = 512  # at a time, so that the copy stays in the processor's cache


@functools.cache
def has_fast_product(dtype: torch.dtype) -> bool:
    """Whether torch has a vectorised GEMM for this type on this processor."""
    if dtype == torch.bfloat16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return True


def matmul_reference(x: Tensor, weight: Tensor) -> Tensor:
    """Computes `x @ weight.T`. Without 16-bit arithmetic, it widens a few rows at a time to float32."""
    if x.is_cuda or len(x) <= FEW_TOKENS or has_fast_product(x.dtype):
        return F.linear(x, weight)
    wide = x.float()
    return torch.cat([F.linear(wide, rows.float()).to(x.dtype) for rows in weight.split(WIDENED_ROWS)], -1)

"""Where cuBLAS may serve: at the shapes and sizes for which it was seen to give the Triton kernel's bits.

It is faster on many tokens, but at some sizes it splits K, which changes the order of a token's sums.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F

from arc.kernels.gemm.gemm import dense_gemm
from arc.kernels.gemm.weight_layout import Matrix

MIN_TOKENS = 33  # fewer are bound by memory, where Arc's own kernels are faster
_agrees: dict[tuple[int, int, int, torch.dtype], bool] = {}


def serves(tokens: int, rows: int, inputs: int, dtype: torch.dtype) -> bool:
    return _agrees.get((tokens, rows, inputs, dtype), False)


def compare(rows: int, inputs: int, sizes: Iterable[int], dtype: torch.dtype, device: torch.device) -> None:
    """Tries both on random values, for a weight [rows, inputs] and each of these numbers of tokens."""
    sizes = [size for size in sizes if size >= MIN_TOKENS and (size, rows, inputs, dtype) not in _agrees]
    if not sizes or dtype == torch.float32:
        return
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (
        torch.randn(n, inputs, generator=generator, dtype=dtype, device=device) for n in (max(sizes), rows)
    )
    expected = dense_gemm(x, Matrix(weight), segments=1)
    for size in sizes:
        _agrees[size, rows, inputs, dtype] = torch.equal(F.linear(x[:size], weight), expected[:size])

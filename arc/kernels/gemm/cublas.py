"""Where cuBLAS may serve: at the shapes and sizes for which it was seen to give the Triton kernel's bits.

It is faster on many tokens, but at some sizes it splits K, which changes the order of a token's sums.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from arc.kernels.dispatch import is_hopper
from arc.kernels.formats.fp8_inputs import Fp8Inputs, round_inputs
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm.gemm import dense_gemm
from arc.kernels.gemm.tiling import is_one_wave
from arc.types.layouts import BLOCK

# Fewer tokens are bound by memory, where Arc's own kernels are faster.
MIN_TOKENS = 33
_agrees: dict[tuple[int, int, int, torch.dtype, int | None], bool] = {}


def serves(tokens: int, rows: int, inputs: int, dtype: torch.dtype, input_group: int | None = None) -> bool:
    return _agrees.get((tokens, rows, inputs, dtype, input_group), False)


def scaled_linear(x: Fp8Inputs, matrix: Matrix) -> Tensor:
    assert matrix.scales is not None
    codes, weight = (each.view(torch.float8_e4m3fn) for each in (x.codes, matrix.weight))
    if matrix.layout == "w8a8_blocks":
        return torch._scaled_mm(codes, weight.T, x.scales.T, matrix.scales.T, out_dtype=x.dtype)
    scales = x.scales.view(-1, 1), matrix.scales.view(1, -1)
    return torch._scaled_mm(codes, weight.T, *scales, out_dtype=x.dtype, use_fast_accum=True)


def compare(matrix: Matrix, sizes: Iterable[int], dtype: torch.dtype) -> None:
    """Tries both on random values, in the shape of this matrix and at each of these numbers of tokens."""
    rows, inputs, group, device = matrix.rows, matrix.inputs, matrix.input_group, matrix.weight.device
    sizes = [size for size in sizes if (size, rows, inputs, dtype, group) not in _agrees]
    sizes = [size for size in sizes if size >= MIN_TOKENS and _could_serve(size, matrix, dtype)]
    if not sizes:
        return
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (
        torch.randn(n, inputs, generator=generator, dtype=dtype, device=device) for n in (max(sizes), rows)
    )
    if group:
        assert matrix.scales is not None
        scales = torch.rand(matrix.scales.shape, generator=generator, device=device)
        matrix = Matrix(round_inputs(weight, group).codes, scales, matrix.layout)
    else:
        matrix = Matrix(weight)
    expected = dense_gemm(x, matrix, segments=1)

    def product(x: Tensor) -> Tensor:
        return scaled_linear(round_inputs(x, group), matrix) if group else F.linear(x, weight)

    # Scales applied in another order change few results, which a small size might not show.
    trusted = not group or torch.equal(product(x), expected)
    for size in sizes:
        _agrees[size, rows, inputs, dtype, group] = trusted and torch.equal(
            product(x[:size]), expected[:size]
        )


def _could_serve(tokens: int, matrix: Matrix, dtype: torch.dtype) -> bool:
    if not matrix.input_group:
        return dtype != torch.float32
    if is_one_wave(tokens, matrix):
        return False
    # What `torch._scaled_mm` takes: block scales only on Hopper and from CUDA 12.9, all in rows of 16 bytes.
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    aligned = tokens % 4 == 0 and matrix.rows % BLOCK == 0 and matrix.inputs % (4 * BLOCK) == 0
    return aligned and dtype == torch.bfloat16 and is_hopper() and cuda >= (12, 9)

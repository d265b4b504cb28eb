"""Where cuBLAS may serve: at the shapes and sizes for which it was seen to give the Triton kernel's bits.

It is faster on many tokens, but at some sizes it splits K, which changes the order of a token's sums.
"""

from collections.abc import Iterable
from typing import NamedTuple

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


class Product(NamedTuple):
    """What decides cuBLAS's choice of a kernel."""

    tokens: int
    rows: int
    inputs: int
    dtype: torch.dtype
    input_group: int | None = None
    diagonal: int = 1  # see `diagonal_linear`


_agrees: dict[Product, bool] = {}


def serves(product: Product) -> bool:
    return _agrees.get(product, False)


def scaled_linear(x: Fp8Inputs, matrix: Matrix) -> Tensor:
    """As `gemm`. Inputs that are wider than the matrix take a launch for each block of the diagonal."""
    out, parts = x.codes.new_empty(len(x.codes), matrix.rows, dtype=x.dtype), x.split(matrix.inputs)
    rows = matrix.rows // len(parts)
    for start, part, target in zip(range(0, matrix.rows, rows), parts, out.split(rows, 1), strict=True):
        own = matrix.part(start, rows)
        assert own.scales is not None
        codes, weight = (each.view(torch.float8_e4m3fn) for each in (part.codes, own.weight))
        by_row = matrix.layout == "w8a8_rows"
        scales = (
            (part.scales.view(-1, 1), own.scales.view(1, -1)) if by_row else (part.scales.T, own.scales.T)
        )
        torch._scaled_mm(codes, weight.T, *scales, out_dtype=x.dtype, use_fast_accum=by_row, out=target)
    return out


def compare(matrix: Matrix, sizes: Iterable[int], dtype: torch.dtype, diagonal: int = 1) -> None:
    """Tries both on random values, in the shape of this matrix and at each of these numbers of tokens."""
    rows, inputs, group, device = matrix.rows, matrix.inputs, matrix.input_group, matrix.weight.device
    products = (Product(size, rows, inputs, dtype, group, diagonal) for size in sizes)
    untried = [each for each in products if each not in _agrees and _could_serve(each, matrix)]
    if not untried:
        return
    generator, most = torch.Generator(device).manual_seed(0), max(each.tokens for each in untried)
    x, weight = (
        torch.randn(shape, generator=generator, dtype=dtype, device=device)
        for shape in ((most, diagonal * inputs), (rows, inputs))
    )
    if group:
        assert matrix.scales is not None
        scales = torch.rand(matrix.scales.shape, generator=generator, device=device)
        matrix = Matrix(round_inputs(weight, group).codes, scales, matrix.layout)
    else:
        matrix = Matrix(weight)
    expected = dense_gemm(x, matrix, segments=1)

    def agrees(tokens: int) -> bool:
        y = scaled_linear(round_inputs(x[:tokens], group), matrix) if group else F.linear(x[:tokens], weight)
        return torch.equal(y, expected[:tokens])

    # Scales applied in another order change few results, which a small size might not show.
    trusted = not group or agrees(most)
    for product in untried:
        _agrees[product] = trusted and agrees(product.tokens)


def _could_serve(product: Product, matrix: Matrix) -> bool:
    tokens, rows, inputs, dtype, input_group, diagonal = product
    if tokens < MIN_TOKENS:
        return False
    if not input_group:
        return dtype != torch.float32 and diagonal == 1
    # A diagonal's blocks run one after another, so each must fill the GPU with cuBLAS's own tiles.
    if is_one_wave(tokens, matrix) or (diagonal > 1 and is_one_wave(tokens // diagonal, matrix, 128, 128)):
        return False
    # What `torch._scaled_mm` takes: block scales only on Hopper and from CUDA 12.9, all in rows of 16 bytes.
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    aligned = tokens % 4 == 0 and rows % (diagonal * BLOCK) == 0 and inputs % (4 * BLOCK) == 0
    return aligned and dtype == torch.bfloat16 and is_hopper() and cuda >= (12, 9)

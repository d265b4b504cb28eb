"""Reading quantised weights inside a kernel. `weight_layout` defines the same things in torch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.gemm.weight_layout import Matrix, dequantise_reference
from arc.kernels.kv_quant.codes import bytes_of, fourth_quarter, look_up_halves

STRIP, GROUP = tl.constexpr(16), tl.constexpr(128)


@triton.constexpr_function
def is_scaled(layout: str, dtype: tl.dtype) -> bool:
    """Whether weights meet the tensor cores already scaled, by a scale rounded to `dtype`.

    Then a dequantised copy gives the same bits. At 4 bits, scaling the sums takes fewer instructions.
    """
    return layout == "fp8" and dtype != tl.float32


@triton.jit
def _multiply_add(pairs: tl.tensor, factor: tl.tensor, addend: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """A fused multiply-add on words that each hold two 16-bit floats."""
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;" if BF16 else "fma.rn.f16x2 $0, $1, $2, $3;",
        "=r,r,r,r", [pairs, factor, addend], tl.uint32, True, 1,
    )  # fmt: skip


@triton.jit
def _mask_and_set(words: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """`words & mask | bits` in one instruction. Given two constants, the compiler would take two."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [words, mask, bits], tl.uint32, True, 1
    )


@triton.jit
def _both(half: tl.constexpr) -> tl.tensor:
    return tl.full([], half * 0x10001, tl.uint32)


@triton.jit
def _e4m3_pairs(words: tl.tensor, factors: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Widens each half's upper byte: its bits move into place, and `factors` mend the exponent's bias."""
    magnitudes = words >> 4 & 0x07F007F0 if BF16 else words >> 1 & 0x3F803F80
    pairs = words & 0x80008000 | magnitudes
    return _multiply_add(pairs, factors, _both(0x8000), BF16)


@triton.jit
def _nibble_pairs(words: tl.tensor, zeros: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Widens each half's lowest nibble, minus the zero. From 128 (or 1024) up, a float's last bit is 1."""
    BASE: tl.constexpr = 0x4300 if BF16 else 0x6400
    raised = _mask_and_set(words, _both(15), _both(BASE))
    minus_zeros = zeros * 0x10001 + _both(BASE | 0x8000)
    return _multiply_add(raised, _both(0x3F80 if BF16 else 0x3C00), minus_zeros, BF16)


@triton.jit
def _e2m1_pairs(words: tl.tensor, scales: tl.tensor, BF16: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Widens each half's lowest nibble, and finds the largest of the four scales in each row's scale word.

    As for e4m3, a power of two mends the bias. It also takes each run of 32 down to that largest scale.
    """
    ROWS: tl.constexpr = words.shape[0]
    e0, e1, e2, e3 = scales & 255, scales >> 8 & 255, scales >> 16 & 255, scales >> 24 & 255
    max_exponent = tl.maximum(tl.maximum(e0, e1), tl.maximum(e2, e3))
    exponents = tl.reshape(tl.join(tl.join(e0, e2), tl.join(e1, e3)), (ROWS, 4))
    factors = tl.maximum(exponents - max_exponent[:, None] + (253 if BF16 else 29), 0)
    factors *= 0x800080 if BF16 else 0x4000400  # into the exponent of each half
    factors = tl.reshape(tl.broadcast_to(factors[:, :, None], (ROWS, 4, 16)), (ROWS, 64)).to(tl.uint32)
    magnitudes = words << 6 & 0x01C001C0 if BF16 else words << 9 & 0x0E000E00
    pairs = _multiply_add(words << 12 & 0x80008000 | magnitudes, factors, _both(0x8000), BF16)
    return pairs, (max_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _rows_of(strips: tl.tensor) -> tl.tensor:
    return tl.reshape(strips[:, None] * STRIP + tl.arange(0, STRIP)[None, :], (strips.shape[0] * STRIP,))


@triton.jit
def load_group(
    Weight: tl.tensor, Scales: tl.tensor, strips: tl.tensor, group: tl.tensor,
    GROUPS: tl.constexpr, LAYOUT: tl.constexpr, dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Loads one group of some strips: values [rows, 128], and the scales they need unless `is_scaled`."""
    STRIPS: tl.constexpr = strips.shape[0]
    BF16: tl.constexpr = dtype == tl.bfloat16
    BITS: tl.constexpr = 8 if LAYOUT == "fp8" else 4
    WORDS: tl.constexpr = 64 * BITS
    Strips = Weight + strips[:, None].to(tl.int64) * GROUPS * WORDS + tl.arange(0, WORDS)[None, :]
    words = tl.load(Strips + group * WORDS).to(tl.uint32)
    words = tl.permute(tl.reshape(words, (STRIPS, BITS // 2, 8, 4, 4)), (0, 2, 1, 4, 3))
    row = _rows_of(strips)
    if BITS == 8:
        scales = tl.load(Scales + row // GROUP * GROUPS + group)
        words = tl.reshape(words, (STRIPS, 8, 64))
        if is_scaled(LAYOUT, dtype):
            factors = tl.load(Scales + strips * STRIP // GROUP * GROUPS + group) * (
                2.0**120 if BF16 else 256.0
            )
            factors = factors.to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32)[:, None, None] * 0x10001
        else:
            factors = _both(0x5C00)
        pairs = tl.join(_e4m3_pairs(words << 8, factors, BF16), _e4m3_pairs(words, factors, BF16))
        pairs = tl.reshape(tl.permute(pairs, (0, 3, 1, 2)), (STRIPS * STRIP, 64))
    else:
        encoded = tl.load(Scales + (row // STRIP * GROUPS * STRIP + row % STRIP) + group * STRIP)
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
        pairs = tl.reshape(tl.permute(pairs, (0, 6, 1, 2, 3, 5, 4)), (STRIPS * STRIP, 64))
        if LAYOUT == "awq":
            scales = (encoded & -16).to(tl.float32, bitcast=True)
            pairs = _nibble_pairs(pairs, (encoded & 15).to(tl.uint32)[:, None], BF16)
        else:
            pairs, scales = _e2m1_pairs(pairs, encoded, BF16)
    values = tl.reshape(tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)), (STRIPS * STRIP, GROUP))
    return values.to(tl.bfloat16 if BF16 else tl.float16, bitcast=True).to(dtype), scales


@triton.jit
def _rows_and_columns(nibbles: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    low, high = look_up_halves(nibbles, BITS)
    return tl.join(low, high)


@triton.jit
def load_rotated_group(
    Weight: tl.tensor, Scales: tl.tensor, strips: tl.tensor, group: tl.tensor,
    GROUPS: tl.constexpr, BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Loads a group as `load_group` does, but as rotated int8 levels. `Scales` points to pairs of scales."""
    STRIPS: tl.constexpr = strips.shape[0]
    Plane = Weight + strips[:, None].to(tl.int64) * GROUPS * 64 * BITS + tl.arange(0, 64)[None, :]
    Plane += group * 64 * BITS
    a, b = tl.load(Plane).to(tl.uint32), tl.load(Plane + 64).to(tl.uint32)
    if BITS == 2:
        c, d = a >> 2, b >> 2
    else:
        c = tl.load(Plane + 128).to(tl.uint32)
        d = fourth_quarter(a, b, c)
    words = tl.join(
        tl.join(_rows_and_columns(a, BITS), _rows_and_columns(c, BITS)),
        tl.join(_rows_and_columns(b, BITS), _rows_and_columns(d, BITS)),
    )
    # From (strip, lane row, lane column, half of the inputs, half of the rows, quarter).
    words = tl.permute(tl.reshape(words, (STRIPS, 8, 4, 2, 2, 4)), (0, 4, 1, 5, 3, 2))
    row = _rows_of(strips)
    pairs = tl.load(Scales + (row // STRIP * GROUPS * 8 + row % 8) + group * 8)
    scales = tl.where(row % STRIP < 8, pairs << 16, pairs & -65536).to(tl.float32, bitcast=True)
    return bytes_of(tl.reshape(words, (STRIPS * STRIP, GROUP // 4))), scales


@triton.jit
def _dequantise(
    Weight: tl.tensor, Scales: tl.tensor, Out: tl.tensor, GROUPS: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    group, strips = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4)
    values, scales = load_group(Weight, Scales, strips, group, GROUPS, LAYOUT, Out.dtype.element_ty)
    if not is_scaled(LAYOUT, Out.dtype.element_ty):
        values = values.to(tl.float32) * scales[:, None]
    row = tl.program_id(1).to(tl.int64) * 4 * STRIP + tl.arange(0, 4 * STRIP)[:, None]
    tl.store(Out + (row * GROUPS + group) * GROUP + tl.arange(0, GROUP)[None, :], values)


@kernel_for(dequantise_reference)
def dequantise(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if not matrix.in_strips or matrix.rotated:  # no step dequantises these
        return dequantise_reference(matrix, dtype)
    groups = matrix.weight.shape[1]
    out = matrix.weight.new_empty(matrix.rows, matrix.inputs, dtype=dtype)
    _dequantise[groups, matrix.rows // 64](matrix.weight, matrix.scales, out, groups, matrix.layout)
    return out

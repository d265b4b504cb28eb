"""Reading quantised weights inside a kernel. `weight_layout` defines the same things in torch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.formats.trellis import decode_runs, trellis_book
from arc.kernels.formats.weight_layout import Matrix, dequantise_reference
from arc.kernels.kv_quant.codes import bytes_of, fourth_quarter, look_up_halves
from arc.kernels.kv_quant.page_format import codebook
from arc.types.layouts import INT4_GROUPS, SCALED_FIRST, TRELLIS, WeightLayout

STRIP, GROUP = tl.constexpr(16), tl.constexpr(128)


@triton.constexpr_function
def is_scaled(layout: str, dtype: tl.dtype) -> bool:
    """Whether weights meet the tensor cores already scaled, by a scale rounded to `dtype`.

    Then a dequantised copy gives the same bits.
    """
    return layout in (INT4_GROUPS if dtype == tl.float32 else SCALED_FIRST)


@triton.constexpr_function
def _int4_scales_per_group(layout: "WeightLayout") -> int:
    return GROUP.value // INT4_GROUPS[layout]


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
def _multiply(pairs: tl.tensor, factors: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    return _multiply_add(pairs, factors, _both(0x8000), BF16)


@triton.jit
def _twice(halves: tl.tensor) -> tl.tensor:
    """Puts a uint16 in both halves of a word. Written so, it costs nothing beside a multiplication."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [halves], tl.uint32, True, 1)


@triton.jit
def _pair_of(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32s to a 16-bit type, into both halves of a word."""
    return _twice(x.to(dtype).to(tl.uint16, bitcast=True))


@triton.jit
def _spread(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Repeats each column of [rows, n] in place, to [rows, COLUMNS]."""
    ROWS: tl.constexpr = x.shape[0]
    runs = tl.broadcast_to(x[:, :, None], (ROWS, x.shape[1], COLUMNS // x.shape[1]))
    return tl.reshape(runs, (ROWS, COLUMNS))


@triton.jit
def _widen(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Splits words [rows, 64] into values [rows, 128]. The halves are float16 unless `dtype` is bfloat16."""
    halves = tl.reshape(tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)), (pairs.shape[0], GROUP))
    return halves.to(tl.bfloat16 if dtype == tl.bfloat16 else tl.float16, bitcast=True).to(dtype)


@triton.jit
def _e4m3_values(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Widens each byte: its bits move into place, and a factor mends the bias. In 16 bits it scales too."""
    BF16: tl.constexpr = dtype == tl.bfloat16
    upper = tl.reshape(tl.permute(tl.join(words << 8, words), (0, 3, 1, 2)), (scales.shape[0], 64))
    magnitudes = upper >> 4 & 0x07F007F0 if BF16 else upper >> 1 & 0x3F803F80
    if dtype == tl.float32:
        factors = _both(0x5C00)
    else:
        factors = _pair_of(scales * (2.0**120 if BF16 else 256.0), dtype)[:, None]
    return _widen(_multiply(upper & 0x80008000 | magnitudes, factors, BF16), dtype)


@triton.jit
def _in_order(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Arranges the four pairs of codes that each word holds as [rows, 64]."""
    pairs = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(tl.permute(pairs, (0, 6, 1, 2, 3, 5, 4)), (first.shape[0] * STRIP, 64))


@triton.jit
def _int4_values(words: tl.tensor, encoded: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Widens each nibble, less its zero and times its scale.

    From 128 (or 1024) up, a float's last bit is worth 1, so a nibble can be set into it.
    """
    BF16: tl.constexpr = dtype == tl.bfloat16
    BASE: tl.constexpr = 0x4300 if BF16 else 0x6400
    nibbles = _in_order(words, words >> 4, words >> 8, words >> 12)
    raised = _mask_and_set(nibbles, _both(15), _both(BASE))
    minus_zeros = (encoded & 15).to(tl.uint32) * 0x10001 + _both(BASE | 0x8000)
    pairs = _multiply_add(raised, _both(0x3F80 if BF16 else 0x3C00), _spread(minus_zeros, 64), BF16)
    scales = (encoded & -16).to(tl.float32, bitcast=True)
    if dtype == tl.float32:
        values = _widen(pairs, dtype) * _spread(scales, GROUP)
    else:
        values = _widen(_multiply(pairs, _spread(_pair_of(scales, dtype), 64), BF16), dtype)
    return values


@triton.jit
def _e2m1_values(words: tl.tensor, factors: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Widens codes that lie at `E2M1_PLACES`. `factors` [rows, n] mend the bias too, by 2^126 (or 2^14)."""
    BF16: tl.constexpr = dtype == tl.bfloat16
    second = words << 2 & 0x80C080C0 | words >> 6 & 0x01000100
    third = words >> 4 | words << 28
    pairs = _in_order(words << 6 & 0x81C081C0, second, third & 0x81C081C0, words & 0x81C081C0)
    if not BF16:
        pairs = pairs & 0x80008000 | pairs << 3 & 0x0E000E00
    return _widen(_multiply(pairs, _spread(factors, 64), BF16), dtype)


@triton.jit
def _mxfp4_values(words: tl.tensor, encoded: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values over the largest of the four scales in each row's word, and that scale."""
    BF16: tl.constexpr = dtype == tl.bfloat16
    e0, e1, e2, e3 = encoded & 255, encoded >> 8 & 255, encoded >> 16 & 255, encoded >> 24 & 255
    max_exponent = tl.maximum(tl.maximum(e0, e1), tl.maximum(e2, e3))
    exponents = tl.reshape(tl.join(tl.join(e0, e2), tl.join(e1, e3)), (encoded.shape[0], 4))
    factors = tl.maximum(exponents - max_exponent[:, None] + (253 if BF16 else 29), 0)
    factors *= 0x800080 if BF16 else 0x4000400  # into the exponent of each half
    values = _e2m1_values(words, factors.to(tl.uint32), dtype)
    return values, (max_exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _nvfp4_values(
    words: tl.tensor, encoded: tl.tensor, row_scales: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values, from words [rows, 2] of four block scales each, and the scales that float32 still needs."""
    BF16: tl.constexpr = dtype == tl.bfloat16
    octets = encoded.to(tl.uint32)
    if BF16:
        blocks = tl.join(octets << 4, octets >> 4) & 0x07F007F0
    else:
        blocks = tl.join(octets << 7, octets >> 1) & 0x3F803F80
    blocks = _multiply(blocks, _both(0x7B80 if BF16 else 0x5C00), BF16)  # mends e4m3's bias
    if dtype == tl.float32:  # 2^6: every product of a code and a block scale is then exact in float16
        blocks = _multiply(blocks, _both(0x5400), BF16)
    else:
        rows = _pair_of(row_scales * (2.0**126 if BF16 else 2.0**14), dtype)
        blocks = _multiply(blocks, rows[:, None, None], BF16)
    low, high = _twice(blocks.to(tl.uint16)), _twice((blocks >> 16).to(tl.uint16))
    factors = tl.reshape(tl.permute(tl.join(low, high), (0, 1, 3, 2)), (encoded.shape[0], 8))
    return _e2m1_values(words, factors, dtype), row_scales * 256.0


@triton.jit
def _scales_of(Scales: tl.tensor, row: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Points to the first of each row's WORDS words of scales. Its next is a strip further on."""
    return Scales + (row // STRIP * WORDS * STRIP + row % STRIP)


@triton.jit
def _load_scale_words(First: tl.tensor, group: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Loads the words [rows, COUNT] of one group."""
    return tl.load(First[:, None] + tl.arange(0, COUNT)[None, :] * STRIP + group * COUNT * STRIP)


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
    BITS: tl.constexpr = 8 if LAYOUT == "fp8" or LAYOUT == "fp8_groups" else 4
    WORDS: tl.constexpr = 64 * BITS
    Strips = Weight + strips[:, None].to(tl.int64) * GROUPS * WORDS + tl.arange(0, WORDS)[None, :]
    words = tl.load(Strips + group * WORDS).to(tl.uint32)
    words = tl.permute(tl.reshape(words, (STRIPS, BITS // 2, 8, 4, 4)), (0, 2, 1, 4, 3))
    row = _rows_of(strips)
    if BITS == 8:
        if LAYOUT == "fp8":  # all the rows of a strip have one scale, so a thread loads it once
            first = tl.load(Scales + strips * STRIP // GROUP * GROUPS + group)
            scales = tl.reshape(tl.broadcast_to(first[:, None], (STRIPS, STRIP)), (STRIPS * STRIP,))
        else:
            scales = tl.load(_scales_of(Scales, row, GROUPS) + group * STRIP)
        values = _e4m3_values(tl.reshape(words, (STRIPS, 8, 64)), scales, dtype)
    else:
        if LAYOUT == "mxfp4":
            encoded = tl.load(_scales_of(Scales, row, GROUPS) + group * STRIP)
            values, scales = _mxfp4_values(words, encoded, dtype)
        elif LAYOUT == "nvfp4":
            First = _scales_of(Scales, row, 2 * GROUPS + 1)
            row_scales = tl.load(First + 2 * GROUPS * STRIP).to(tl.float32, bitcast=True)
            values, scales = _nvfp4_values(words, _load_scale_words(First, group, 2), row_scales, dtype)
        else:
            COUNT: tl.constexpr = _int4_scales_per_group(LAYOUT)
            encoded = _load_scale_words(_scales_of(Scales, row, COUNT * GROUPS), group, COUNT)
            values, scales = _int4_values(words, encoded, dtype), tl.full(row.shape, 1, tl.float32)
    return values, scales


@triton.jit
def _rows_and_columns(nibbles: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    low, high = look_up_halves(nibbles, BITS)
    return tl.join(low, high)


@triton.jit
def _look_up_levels(a: tl.tensor, b: tl.tensor, c: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """As `decode_runs`, for the scalar code."""
    STRIPS: tl.constexpr = a.shape[0]
    if BITS == 2:
        c, d = a >> 2, b >> 2
    else:
        d = fourth_quarter(a, b, c)
    words = tl.join(
        tl.join(_rows_and_columns(a, BITS), _rows_and_columns(c, BITS)),
        tl.join(_rows_and_columns(b, BITS), _rows_and_columns(d, BITS)),
    )
    # From (strip, lane row, lane column, half of the inputs, half of the rows, quarter).
    words = tl.permute(tl.reshape(words, (STRIPS, 8, 4, 2, 2, 4)), (0, 4, 1, 5, 3, 2))
    return tl.reshape(words, (STRIPS * STRIP, GROUP // 4))


@triton.constexpr_function
def is_trellis(layout: str) -> bool:
    return layout in TRELLIS


@triton.constexpr_function
def level_unit(layout: str, bits: int) -> float:
    """What one step of a rotated layout's int8 levels is worth."""
    return float((trellis_book(bits) if layout in TRELLIS else codebook(bits)).unit)


@triton.jit
def load_rotated_group(
    Weight: tl.tensor, Scales: tl.tensor, strips: tl.tensor, group: tl.tensor,
    GROUPS: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Loads a group as `load_group` does, but as rotated int8 levels. `Scales` points to pairs of scales."""
    Plane = Weight + strips[:, None].to(tl.int64) * GROUPS * 64 * BITS + tl.arange(0, 64)[None, :]
    Plane += group * 64 * BITS
    a, b = tl.load(Plane).to(tl.uint32), tl.load(Plane + 64).to(tl.uint32)
    c = tl.load(Plane + 128).to(tl.uint32) if BITS == 3 else b
    words = decode_runs(a, b, c, BITS) if is_trellis(LAYOUT) else _look_up_levels(a, b, c, BITS)
    row = _rows_of(strips)
    pairs = tl.load(Scales + (row // STRIP * GROUPS * 8 + row % 8) + group * 8)
    scales = tl.where(row % STRIP < 8, pairs << 16, pairs & -65536).to(tl.float32, bitcast=True)
    return bytes_of(words), scales


@triton.jit
def _dequantise(
    Weight: tl.tensor,
    Scales: tl.tensor,
    Out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = triton.cdiv(K, GROUP)
    group, strips = tl.program_id(0), (tl.program_id(1) * 4 + tl.arange(0, 4)) % (N // STRIP)
    values, scales = load_group(Weight, Scales, strips, group, GROUPS, LAYOUT, Out.dtype.element_ty)
    if not is_scaled(LAYOUT, Out.dtype.element_ty):
        values = values.to(tl.float32) * scales[:, None]
    row = tl.program_id(1).to(tl.int64) * 4 * STRIP + tl.arange(0, 4 * STRIP)[:, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(Out + row * K + column, values, (row < N) & (column < K))


@kernel_for(dequantise_reference)
def dequantise(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if not matrix.in_strips or matrix.rotated:  # no step dequantises these
        return dequantise_reference(matrix, dtype)
    rows, inputs, groups = matrix.rows, matrix.inputs, matrix.weight.shape[1]
    out = matrix.weight.new_empty(rows, inputs, dtype=dtype)
    _dequantise[groups, triton.cdiv(rows, 64)](matrix.weight, matrix.scales, out, rows, inputs, matrix.layout)
    return out

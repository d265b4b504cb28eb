"""Weight matrices that stay packed in memory, in torch and inside a kernel.

A packed matrix is int32 words [rows / 16, inputs / 128, words]. Each entry of the first two axes is a strip
of 16 rows by one group of 128 inputs, in the order in which a warp hands values to the tensor cores. So a
thread loads 16 bytes at a time, and a mask and a shift leave two neighbouring inputs in one register.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for

STRIP, GROUP = tl.constexpr(16), tl.constexpr(128)


class Matrix(NamedTuple):
    """Plain [rows, inputs], or packed at 8 or 4 bits.

    At 8 bits the codes are e4m3, and `scales` is float32 [rows / 128, groups]. At 4 bits a weight is
    (code - zero) * scale, and `scales` is int32 [rows / 16, groups, 16]: a float32 whose last four bits
    hold the zero instead, which loses nothing of a 16-bit scale.
    """

    weight: Tensor
    scales: Tensor | None = None

    @property
    def bits(self) -> int:
        """Of a code; 0 if the matrix is plain."""
        return 0 if self.scales is None else self.weight.shape[2] // 64

    @property
    def rows(self) -> int:
        return len(self.weight) * (16 if self.bits else 1)

    def part(self, start: int, rows: int) -> "Matrix":
        """Whole rows; of a packed matrix, whole blocks of 128."""
        weight, scales = (
            None if x is None else x[start * len(x) // self.rows : (start + rows) * len(x) // self.rows]
            for x in self
        )
        assert weight is not None
        return Matrix(weight, scales)


# A row is (strip, half, lane row); an input is (group, load, step, half, lane column, parity), where a step
# is 16 inputs. Within a word, the order is from its lowest bits up.
_CUTS = {4: (2, 8, 2, 4, 2, 4, 2), 8: (2, 8, 4, 2, 2, 4, 2)}
_ORDER = (0, 3, 4, 2, 7, 5, 6, 8, 1), (0, 3, 4, 2, 7, 5, 8, 6, 1)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [rows, inputs] as words."""
    strips, groups, cut = len(codes) // 16, codes.shape[1] // 128, _CUTS[bits]
    ordered = codes.reshape(strips, *cut[:2], groups, *cut[2:]).permute(_ORDER[bits == 4])
    ordered = ordered.reshape(strips, groups, -1)
    return (ordered[..., ::2] | ordered[..., 1::2] << 4 if bits == 4 else ordered).view(torch.int32)


def _unpack_codes(words: Tensor, bits: int) -> Tensor:
    strips, groups, cut, order = *words.shape[:2], _CUTS[bits], _ORDER[bits == 4]
    codes, shape = words.view(torch.uint8), (strips, *cut[:2], groups, *cut[2:])
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    codes = codes.view([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(9)])
    return codes.reshape(16 * strips, groups, 128)


def pack_scales(scales: Tensor, zeros: Tensor) -> Tensor:
    """A 4-bit matrix's scales and zeros, both [rows, groups]."""
    return (scales.float().view(torch.int32) & -16 | zeros).unflatten(0, (-1, 16)).transpose(1, 2)


def expand_reference(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The matrix as plain [rows, inputs]."""
    if matrix.scales is None:
        return matrix.weight.to(dtype)
    codes = _unpack_codes(matrix.weight, matrix.bits)
    if matrix.bits == 8:
        values = codes.view(torch.float8_e4m3fn).float() * matrix.scales.repeat_interleave(128, 0)[..., None]
    else:
        sides = matrix.scales.transpose(1, 2).flatten(0, 1)[..., None]
        values = (codes - (sides & 15)) * (sides & -16).view(torch.float32)
    return values.flatten(1).to(dtype)


@triton.jit
def _multiply_add(pairs: tl.tensor, factor: tl.tensor, addend: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """On words that each hold two 16-bit floats."""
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
def _e4m3_pairs(words: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Each half's upper byte. Its bits move into place, and a power of two mends the exponent's bias."""
    sizes = words >> 4 & 0x07F007F0 if BF16 else words >> 1 & 0x3F803F80
    return _multiply_add(words & 0x80008000 | sizes, _both(0x7B80 if BF16 else 0x5C00), _both(0x8000), BF16)


@triton.jit
def _nibble_pairs(words: tl.tensor, zeros: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Each half's lowest nibble, minus the zero. In the floats from 128 (or 1024) up, the last bit is 1."""
    BASE: tl.constexpr = 0x4300 if BF16 else 0x6400
    raised, minus_zeros = _mask_and_set(words, _both(15), _both(BASE)), zeros * 0x10001 + _both(BASE | 0x8000)
    return _multiply_add(raised, _both(0x3F80 if BF16 else 0x3C00), minus_zeros, BF16)


@triton.jit
def load_group(
    Weight: tl.tensor, Scales: tl.tensor, strips: tl.tensor, group: tl.tensor,
    GROUPS: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One group of some strips: exact values [rows, 128], and the scale [rows] that each row still needs."""
    STRIPS: tl.constexpr = strips.shape[0]
    BF16: tl.constexpr = dtype == tl.bfloat16
    WORDS: tl.constexpr = 64 * BITS
    Strips = Weight + strips[:, None].to(tl.int64) * GROUPS * WORDS + tl.arange(0, WORDS)[None, :]
    words = tl.load(Strips + group * WORDS).to(tl.uint32)
    words = tl.permute(tl.reshape(words, (STRIPS, BITS // 2, 8, 4, 4)), (0, 2, 1, 4, 3))
    row = tl.reshape(strips[:, None] * STRIP + tl.arange(0, STRIP)[None, :], (STRIPS * STRIP,))
    if BITS == 8:
        scales = tl.load(Scales + row // GROUP * GROUPS + group)
        words = tl.reshape(words, (STRIPS, 8, 64))
        pairs = tl.join(_e4m3_pairs(words << 8, BF16), _e4m3_pairs(words, BF16))
        pairs = tl.reshape(tl.permute(pairs, (0, 3, 1, 2)), (STRIPS * STRIP, 64))
    else:
        sides = tl.load(Scales + (row // STRIP * GROUPS * STRIP + row % STRIP) + group * STRIP)
        scales = (sides & -16).to(tl.float32, bitcast=True)
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
        pairs = tl.reshape(tl.permute(pairs, (0, 6, 1, 2, 3, 5, 4)), (STRIPS * STRIP, 64))
        pairs = _nibble_pairs(pairs, (sides & 15).to(tl.uint32)[:, None], BF16)
    values = tl.reshape(tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)), (STRIPS * STRIP, GROUP))
    return values.to(tl.bfloat16 if BF16 else tl.float16, bitcast=True).to(dtype), scales


@triton.jit
def _expand(
    Weight: tl.tensor, Scales: tl.tensor, Out: tl.tensor, GROUPS: tl.constexpr, BITS: tl.constexpr
) -> None:
    group, strips = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4)
    values, scales = load_group(Weight, Scales, strips, group, GROUPS, BITS, tl.float32)
    row = tl.program_id(1).to(tl.int64) * 4 * STRIP + tl.arange(0, 4 * STRIP)[:, None]
    tl.store(Out + (row * GROUPS + group) * GROUP + tl.arange(0, GROUP)[None, :], values * scales[:, None])


@kernel_for(expand_reference)
def expand(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.scales is None:
        return matrix.weight.to(dtype)
    groups = matrix.weight.shape[1]
    out = matrix.weight.new_empty(matrix.rows, 128 * groups, dtype=dtype)
    _expand[groups, matrix.rows // 64](*matrix, out, groups, matrix.bits)
    return out

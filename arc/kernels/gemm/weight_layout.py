"""Weight matrices that stay quantised in memory. `weight_codes` reads the same things inside a kernel.

Most quantised matrices are int32 words [rows / 16, inputs / 128, words]. The first two axes pick a strip
of 16 rows by one group of 128 inputs, in the order in which a warp hands values to the tensor cores. So a
thread loads 8 or 16 bytes at a time, and a mask and a shift leave neighbouring inputs in one register.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from arc.kernels.kv_quant.page_format import from_planes, hadamard, levels_of, to_planes
from arc.types.layouts import BITS, BLOCK, ROW_MAJOR, WeightLayout

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# Bit i negates input i of a group. Saved weights depend on it, so it is no draw from a generator.
_SIGNS = 0x243F6A8885A308D313198A2E03707344


class Matrix(NamedTuple):
    """A weight matrix: plain [rows, inputs], or quantised. The `scales` of each layout are:

    - fp8: float32 [rows / 128, groups], for e4m3 codes.
    - awq: int32 [strips, groups, 16]. A weight is (code - zero) * scale, and the word is a float32 whose last
      four bits hold the zero instead, which loses nothing of a 16-bit scale.
    - mxfp4: int32 [strips, groups, 16]. Each byte is the E8M0 scale of 32 e2m1 codes.
    - rotated: bfloat16 [strips, groups, 8, 2], row r at [r % 8, r // 8]. A code picks a level of TurboQuant's
      codebook, and the levels stand for the group times `rotation`.

    The layouts that FP8 tensor cores and cuBLAS read are not in strips, but e4m3 bytes [rows, inputs]:

    - w8a8_blocks: float32 [rows / 128, groups]. Inputs are rounded to FP8, with a scale for each group.
    - w8a8_rows: float32 [rows, 1]. Inputs are rounded to FP8, with a scale for each token.
    - fp8_rows: the same, for inputs that keep their type.
    """

    weight: Tensor
    scales: Tensor | None = None
    layout: WeightLayout | None = None

    @property
    def bits(self) -> int:
        """The bits of a code; 0 if the matrix is plain."""
        return BITS[self.layout] if self.layout else 0

    @property
    def rotated(self) -> bool:
        return self.layout in ("rotated3", "rotated2")

    @property
    def in_strips(self) -> bool:
        return self.layout is not None and self.layout not in ROW_MAJOR

    @property
    def input_group(self) -> int | None:
        """How many of a token's inputs share a scale, if they are rounded to FP8."""
        return {"w8a8_blocks": BLOCK, "w8a8_rows": self.inputs}.get(self.layout or "")

    @property
    def rows(self) -> int:
        return len(self.weight) * (16 if self.in_strips else 1)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] * (BLOCK if self.in_strips else 1)

    def part(self, start: int, rows: int) -> "Matrix":
        """Slices out `rows` rows, which of a quantised matrix must be whole blocks of 128."""

        def cut(x: Tensor) -> Tensor:
            return x[start * len(x) // self.rows : (start + rows) * len(x) // self.rows]

        return Matrix(cut(self.weight), None if self.scales is None else cut(self.scales), self.layout)


@functools.cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A group's rotation times the root of 128: all 1 and -1, which every type holds exactly."""
    signs = torch.tensor([1 - 2 * (_SIGNS >> i & 1) for i in range(BLOCK)], device=device)
    return (signs[:, None] * hadamard(BLOCK, device).sign()).to(dtype)


def _layout(bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How a strip's 128 inputs are cut, and the stored order of (strip, half, lane row, group, those cuts).

    For 16-bit tensor cores an input is (load, step, half, lane column, parity), where a step is 16 inputs;
    for 8-bit ones it is (quarter, half, lane column, byte). Within a word the order is from its lowest bits.
    """
    if bits == 8:
        return (4, 2, 2, 4, 2), (0, 3, 4, 2, 7, 5, 6, 8, 1)
    if bits == 4:
        return (2, 4, 2, 4, 2), (0, 3, 4, 2, 7, 5, 8, 6, 1)
    return (4, 2, 4, 4), (0, 3, 4, 2, 6, 5, 1, 7)


def interleave_codes(codes: Tensor, bits: int) -> Tensor:
    """Lays out uint8 codes [rows, inputs] as a quantised matrix's words."""
    strips, groups = len(codes) // 16, codes.shape[1] // BLOCK
    cuts, order = _layout(bits)
    ordered = codes.reshape(strips, 2, 8, groups, *cuts).permute(order).reshape(strips, groups, -1)
    return (ordered if bits == 8 else to_planes(ordered, bits)).view(torch.int32)


def deinterleave_codes(words: Tensor, bits: int) -> Tensor:
    """Undoes `interleave_codes`, giving [rows, groups, 128]."""
    strips, groups, _ = words.shape
    cuts, order = _layout(bits)
    codes, shape = words.view(torch.uint8), (strips, 2, 8, groups, *cuts)
    codes = (codes if bits == 8 else from_planes(codes, bits)).view([shape[axis] for axis in order])
    return codes.permute([order.index(axis) for axis in range(len(order))]).reshape(-1, groups, BLOCK)


def interleave_scales(scales: Tensor) -> Tensor:
    """Lays out scales [rows, groups] in strips. A thread's two 16-bit scales share a word."""
    strips = scales.unflatten(0, (-1, 16)).transpose(1, 2)
    return (strips.unflatten(2, (2, 8)).mT if scales.itemsize == 2 else strips).contiguous()


def powers_of_two(exponents: Tensor) -> Tensor:
    """Widens E8M0 bytes to float32, whose exponent field they are."""
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def dequantise_reference(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Dequantises the matrix to plain [rows, inputs]."""
    if matrix.scales is None:
        return matrix.weight.to(dtype)
    codes = deinterleave_codes(matrix.weight, matrix.bits) if matrix.in_strips else matrix.weight
    if matrix.bits == 8:
        bands, groups = matrix.scales.shape
        blocks = codes.view(torch.float8_e4m3fn).float().view(bands, -1, groups, matrix.inputs // groups)
        return (blocks * matrix.scales[:, None, :, None]).view(matrix.rows, -1).to(dtype)
    strips = matrix.scales.mT.flatten(2) if matrix.rotated else matrix.scales
    scales = strips.transpose(1, 2).flatten(0, 1).contiguous()[..., None]
    if matrix.layout == "awq":
        values = (codes - (scales & 15)) * (scales & -16).view(torch.float32)
    elif matrix.layout == "mxfp4":
        values = e2m1_values(codes).unflatten(2, (4, -1)) * powers_of_two(scales)[..., None]
    else:
        rotated = levels_of(codes, matrix.bits) * scales
        values = rotated @ rotation(codes.device, torch.float32).T * BLOCK**-0.5
    return values.flatten(1).to(dtype)


def e2m1_values(codes: Tensor) -> Tensor:
    return torch.tensor(E2M1, dtype=torch.float32, device=codes.device)[codes.int()]

"""Weight matrices that stay quantised in memory. `weight_codes` reads the same things inside a kernel.

Most quantised matrices are int32 words [rows / 16, inputs / 128, words]. The first two axes pick a strip
of 16 rows by one group of 128 inputs, in the order in which a warp hands values to the tensor cores. So a
thread loads 8 or 16 bytes at a time, and a mask and a shift leave neighbouring inputs in one register.
Inputs that end within a group are padded, with codes that no product reads.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from arc.kernels.formats.trellis import trellis_levels
from arc.kernels.kv_quant.page_format import from_planes, hadamard, levels_of, to_planes
from arc.types.layouts import BITS, BLOCK, INT4_GROUPS, NVFP4_GROUP, ROW_MAJOR, TRELLIS, WeightLayout

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# Where the bits of four e2m1 codes move in a word; those of its upper half go 16 further round. One shift
# and a mask then put most codes in a bfloat16's sign and lowest exponent bits, where nibbles would take two.
E2M1_PLACES = (0, 1, 2, 9, 4, 5, 14, 13, 10, 11, 12, 19, 6, 7, 8, 15)
# Bit i negates input i of a group. Saved weights depend on it, so it is no draw from a generator.
_SIGNS = 0x243F6A8885A308D313198A2E03707344


class Matrix(NamedTuple):
    """A weight matrix: plain [rows, inputs], or quantised. The `scales` of each layout are:

    - fp8: float32 [rows / 128, groups], for e4m3 codes.
    - fp8_groups: float32 [strips, groups, 16], for the same codes where the sides are not whole blocks.
    - int4: int32 [strips, scales of a row, 16]. A weight is (code - zero) * scale, and the word is a float32
      whose last four bits hold the zero instead, which loses nothing of a 16-bit scale.
    - nvfp4: int32 [strips, 2 * groups + 1, 16]. Each byte is the e4m3 scale of 16 e2m1 codes, but a row's
      last word is a float32 that scales the whole row.
    - mxfp4: int32 [strips, groups, 16]. Each byte is the E8M0 scale of 32 e2m1 codes.
    - rotated: bfloat16 [strips, groups, 8, 2], row r at [r % 8, r // 8]. A code picks a level of TurboQuant's
      codebook, and the levels stand for the group times `rotation`.
    - trellis: as rotated, but `trellis` lays out the codes and gives their levels.

    The layouts that FP8 tensor cores and cuBLAS read are not in strips, but e4m3 bytes [rows, inputs]:

    - w8a8_blocks: float32 [rows / 128, groups]. Inputs are rounded to FP8, with a scale for each group.
    - w8a8_rows: float32 [rows, 1]. Inputs are rounded to FP8, with a scale for each token.
    - fp8_rows: the same, for inputs that keep their type.
    """

    weight: Tensor
    scales: Tensor | None = None
    layout: WeightLayout | None = None
    padding: int = 0  # what the last group lacks of 128 inputs

    @property
    def bits(self) -> int:
        """The bits of a code; 0 if the matrix is plain."""
        return BITS[self.layout] if self.layout else 0

    @property
    def rotated(self) -> bool:
        return self.layout in ("rotated3", "rotated2", *TRELLIS)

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
        return self.weight.shape[1] * (BLOCK if self.in_strips else 1) - self.padding

    def part(self, start: int, rows: int) -> "Matrix":
        """Slices out `rows` rows, which must be whole strips or blocks if the layout has those."""

        def cut(x: Tensor) -> Tensor:
            return x[start * len(x) // self.rows : (start + rows) * len(x) // self.rows]

        return self._replace(
            weight=cut(self.weight), scales=None if self.scales is None else cut(self.scales)
        )


@functools.cache
def rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A group's rotation times the root of 128: all 1 and -1, which every type holds exactly."""
    signs = torch.tensor([1 - 2 * (_SIGNS >> i & 1) for i in range(BLOCK)], device=device)
    return (signs[:, None] * hadamard(BLOCK, device).sign()).to(dtype)


def rotate(x: Tensor) -> Tensor:
    """Cuts [..., inputs] into groups [..., groups, 128], and rotates each, in float32."""
    return x.float().unflatten(-1, (-1, BLOCK)) @ rotation(x.device, torch.float32) * BLOCK**-0.5


def unrotate(groups: Tensor) -> Tensor:
    return (groups @ rotation(groups.device, torch.float32).T * BLOCK**-0.5).flatten(-2)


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


def nibbles_of(words: Tensor) -> Tensor:
    """Unpacks each row of bytes or words to uint8 codes, from the lowest nibble up."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def pad_columns(x: Tensor, multiple: int) -> Tensor:
    """Appends columns of zeros, up to a multiple of so many."""
    lacking = -x.shape[1] % multiple
    return F.pad(x, (0, lacking)) if lacking else x


def interleave_codes(codes: Tensor, bits: int) -> Tensor:
    """Lays out uint8 codes [rows, inputs] as a quantised matrix's words."""
    codes = pad_columns(codes, BLOCK)
    strips, groups = len(codes) // 16, codes.shape[1] // BLOCK
    cuts, order = _layout(bits)
    ordered = codes.reshape(strips, 2, 8, groups, *cuts).permute(order).reshape(strips, groups, -1)
    return (ordered if bits == 8 else to_planes(ordered, bits)).view(torch.int32)


@functools.cache
def _e2m1_table(device: torch.device, back: bool) -> Tensor:
    """For each of a word's four bytes, and each of its 256 values, the bits that it sets once moved."""
    places = torch.tensor([(place + half) % 32 for half in (0, 16) for place in E2M1_PLACES], device=device)
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return (bits << (places.argsort() if back else places).view(4, 1, 8)).sum(2).int()


def move_e2m1_bits(words: Tensor, back: bool = False) -> Tensor:
    """Moves the nibbles of `interleave_codes` to `E2M1_PLACES`, or back."""
    octets, table = words.view(torch.uint8).view(-1, 4), _e2m1_table(words.device, back)
    moved = (table[i].index_select(0, octets[:, i].int()) for i in range(4))
    return functools.reduce(torch.bitwise_or, moved).view_as(words)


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
    if matrix.rotated:
        scales = matrix.scales.mT.flatten(2).transpose(1, 2).flatten(0, 1)
        return unrotate(_rotated_levels(matrix) * scales[..., None]).to(dtype)
    words = move_e2m1_bits(matrix.weight, back=True) if matrix.layout in ("mxfp4", "nvfp4") else matrix.weight
    codes = deinterleave_codes(words, matrix.bits) if matrix.in_strips else words
    if matrix.bits == 8 and matrix.layout != "fp8_groups":
        bands, groups = matrix.scales.shape
        blocks = codes.view(torch.float8_e4m3fn).float().view(bands, -1, groups, matrix.inputs // groups)
        return (blocks * matrix.scales[:, None, :, None]).view(matrix.rows, -1).to(dtype)
    scales = matrix.scales.transpose(1, 2).flatten(0, 1).contiguous()[..., None]
    if matrix.layout in INT4_GROUPS:
        codes = codes.view(len(codes), -1, INT4_GROUPS[matrix.layout])
        values = (codes - (scales & 15)) * (scales & -16).view(torch.float32)
    elif matrix.layout == "fp8_groups":
        values = codes.view(torch.float8_e4m3fn).float() * scales
    elif matrix.layout == "nvfp4":
        block_scales = scales[:, :-1].contiguous().view(torch.float8_e4m3fn).flatten(1)
        values = nvfp4_values(codes.flatten(1), block_scales, scales[:, -1].view(torch.float32))
    else:
        values = e2m1_values(codes).unflatten(2, (4, -1)) * powers_of_two(scales)[..., None]
    return values.flatten(1)[:, : matrix.inputs].contiguous().to(dtype)


def _rotated_levels(matrix: Matrix) -> Tensor:
    if matrix.layout in TRELLIS:
        return trellis_levels(matrix.weight, matrix.bits)
    return levels_of(deinterleave_codes(matrix.weight, matrix.bits), matrix.bits)


def e2m1_values(codes: Tensor) -> Tensor:
    return torch.tensor(E2M1, dtype=torch.float32, device=codes.device)[codes.int()]


def nvfp4_values(codes: Tensor, block_scales: Tensor, row_scales: Tensor) -> Tensor:
    """The float32 matrix of codes [rows, inputs], e4m3 scales [rows, inputs / 16] and scales [rows, 1]."""
    blocks = e2m1_values(codes).unflatten(1, (-1, NVFP4_GROUP)) * block_scales.float()[..., None]
    return blocks.flatten(1) * row_scales

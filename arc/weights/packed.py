"""Quantised checkpoints, repacked as they load into the layout that the kernels read. No value changes."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from arc.kernels.weight_formats import Matrix, pack_codes, pack_scales
from arc.types.packing import BLOCK
from arc.weights.load import Conversion


class WeightFormat(ABC):
    scales_name: str  # beside `weight`, the name of a part's second target

    @abstractmethod
    def empty(self, rows: int, inputs: int) -> Matrix: ...

    @abstractmethod
    def conversions(self, name: str, part: Matrix) -> dict[str, Conversion]:
        """How the targets of the projection that a checkpoint calls `name` are made."""

    @abstractmethod
    def finish_dummy(self, matrix: Matrix) -> None:
        """Makes random bits into weights whose rows have a length of about 1."""


class BlockFp8(WeightFormat):
    """e4m3 [rows, inputs], times one scale per 128 x 128 block."""

    scales_name = "weight_scale_inv"

    def empty(self, rows: int, inputs: int) -> Matrix:
        return Matrix(
            _words(rows, inputs, 8), torch.empty(rows // BLOCK, inputs // BLOCK, dtype=torch.float32)
        )

    def conversions(self, name: str, part: Matrix) -> dict[str, Conversion]:
        stored = _stored(part.rows, BLOCK * part.weight.shape[1], dtype=torch.float8_e4m3fn)
        return {
            f"{name}.weight": Conversion(
                {f"{name}.weight": stored}, lambda x: pack_codes(x.view(torch.uint8), 8)
            )
        }

    def finish_dummy(self, matrix: Matrix) -> None:
        assert matrix.scales is not None
        matrix.weight.bitwise_and_(~0x40404040)  # all below 2, which leaves out NaN
        matrix.scales.fill_((BLOCK * matrix.weight.shape[1]) ** -0.5 / 0.6)


class Awq(WeightFormat):
    """4-bit codes [inputs, rows], less a zero and times a scale that are both [inputs / 128, rows]."""

    scales_name = "scales"

    def empty(self, rows: int, inputs: int) -> Matrix:
        return Matrix(
            _words(rows, inputs, 4), torch.empty(rows // 16, inputs // BLOCK, 16, dtype=torch.int32)
        )

    def conversions(self, name: str, part: Matrix) -> dict[str, Conversion]:
        rows, groups = part.rows, part.weight.shape[1]
        codes = {f"{name}.qweight": _stored(groups * BLOCK, rows // 8, dtype=torch.int32)}
        sides = {
            f"{name}.scales": _stored(groups, rows, dtype=torch.float32),
            f"{name}.qzeros": _stored(groups, rows // 8, dtype=torch.int32),
        }
        return {
            f"{name}.weight": Conversion(codes, lambda words: pack_codes(_awq_rows(words), 4)),
            f"{name}.scales": Conversion(
                sides, lambda scales, zeros: pack_scales(scales.T, _awq_rows(zeros))
            ),
        }

    def finish_dummy(self, matrix: Matrix) -> None:
        assert matrix.scales is not None
        scale = torch.tensor((BLOCK * matrix.weight.shape[1]) ** -0.5 / 4.6, dtype=torch.float32)
        matrix.scales.bitwise_and_(1).add_(7 + (int(scale.view(torch.int32)) & -16))  # zeros of 7 and 8


FORMATS: dict[str, WeightFormat] = {"fp8": BlockFp8(), "awq": Awq()}


def _words(rows: int, inputs: int, bits: int) -> Tensor:
    return torch.empty(rows // 16, inputs // BLOCK, 64 * bits, dtype=torch.int32)


def _stored(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _awq_rows(words: Tensor) -> Tensor:
    """[n, rows / 8] as uint8 [rows, n]. From the lowest nibble, a word has rows 0, 2, 4, 6, 1, 3, 5, 7."""
    octets = words.view(torch.uint8).view(len(words), -1, 2, 2)
    return torch.stack([octets & 15, octets >> 4], -1).permute(1, 3, 4, 2, 0).flatten(0, 3)

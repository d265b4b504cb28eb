"""The forms in which checkpoints hold a quantised matrix, and how each is repacked for the kernels."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from arc.kernels.gemm.weight_codes import dequantise
from arc.kernels.gemm.weight_layout import Matrix, e2m1_values, pack_codes, pack_scales, powers_of_two
from arc.kernels.kv_quant.page_format import from_planes, levels_of, regroup
from arc.types.packing import BITS, BLOCK, QuantFormat
from arc.weights.load import Source

MXFP4_RUN = 32  # inputs that share a scale


class Form(ABC):
    """Repacking changes no value."""

    transposed = False  # the stored tensors have the inputs' axis first

    def __init__(self, packing: QuantFormat) -> None:
        self.packing, self.bits = packing, BITS[packing]

    @abstractmethod
    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        """The stored tensors, by what follows the projection's name."""

    @abstractmethod
    def pack(self, first: Tensor, second: Tensor, /, *more: Tensor) -> tuple[Tensor, Tensor]:
        """The words and scales of a `Matrix`, from those tensors."""

    def values(self, first: Tensor, second: Tensor, /, *more: Tensor) -> Tensor:
        """The float32 matrix that they stand for."""
        return dequantise(Matrix(*self.pack(first, second, *more), self.packing), torch.float32)

    def empty(self, rows: int, inputs: int) -> Matrix:
        words = torch.empty(rows // 16, inputs // BLOCK, 64 * self.bits, dtype=torch.int32)
        return Matrix(words, self.empty_scales(rows, inputs // BLOCK), self.packing)

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // 16, groups, 16, dtype=torch.int32)

    @abstractmethod
    def finish_dummy(self, words: Tensor, scales: Tensor, size: float) -> None:
        """Makes random bits into weights whose root mean square is about `size`."""


class BlockFp8(Form):
    """e4m3 [rows, inputs], times one scale per 128 x 128 block."""

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs), torch.float8_e4m3fn),
            "weight_scale_inv": Source((-(-rows // BLOCK), -(-inputs // BLOCK)), torch.float32),
        }

    def pack(self, codes: Tensor, scales: Tensor, /, *more: Tensor) -> tuple[Tensor, Tensor]:
        return pack_codes(codes.view(torch.uint8), 8), scales

    def values(self, codes: Tensor, scales: Tensor, /, *more: Tensor) -> Tensor:
        blocks = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return codes.float() * blocks[: len(codes), : codes.shape[1]]  # the last blocks may be partial

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // BLOCK, groups, dtype=torch.float32)

    def finish_dummy(self, words: Tensor, scales: Tensor, size: float) -> None:
        words.bitwise_and_(~0x40404040)  # all below 2, which leaves out NaN
        scales.fill_(size / 0.6)


class Awq(Form):
    """4-bit codes [inputs, rows], less a zero and times a scale that are both [inputs / 128, rows]."""

    transposed = True

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "qweight": Source((inputs, rows // 8), torch.int32),
            "scales": Source((inputs // BLOCK, rows), torch.float32),
            "qzeros": Source((inputs // BLOCK, rows // 8), torch.int32),
        }

    def pack(self, codes: Tensor, scales: Tensor, /, *more: Tensor) -> tuple[Tensor, Tensor]:
        (zeros,) = more
        sides = scales.T.view(torch.int32) & -16 | _awq_rows(zeros)
        return pack_codes(_awq_rows(codes), 4), pack_scales(sides)

    def finish_dummy(self, words: Tensor, scales: Tensor, size: float) -> None:
        scale = torch.tensor(size / 4.6, dtype=torch.float32)
        scales.bitwise_and_(1).add_(7 + (int(scale.view(torch.int32)) & -16))  # zeros of 7 and 8


class Mxfp4(Form):
    """e2m1 codes, the earlier input in a byte's low nibble, times an E8M0 scale for every 32 inputs."""

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs // 2), torch.int8),
            "weight_scale_inv": Source((rows, inputs // MXFP4_RUN), torch.float8_e8m0fnu),
        }

    def pack(self, codes: Tensor, scales: Tensor, /, *more: Tensor) -> tuple[Tensor, Tensor]:
        words = scales.view(torch.uint8).view(torch.int32)
        return pack_codes(from_planes(codes.view(torch.uint8), 4), 4), pack_scales(words)

    def values(self, codes: Tensor, scales: Tensor, /, *more: Tensor) -> Tensor:
        runs = e2m1_values(from_planes(codes.view(torch.uint8), 4)).unflatten(1, (-1, MXFP4_RUN))
        return (runs * powers_of_two(scales)[..., None]).flatten(1)

    def finish_dummy(self, words: Tensor, scales: Tensor, size: float) -> None:
        scales.view(torch.uint8).fill_(127 + round(math.log2(size / 2.9)))


class Rotated(Form):
    """What `arc convert` writes; docs/experts.md defines it. It owes nothing to the kernels' layout."""

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "codes": Source((rows, inputs * self.bits // 8), torch.uint8),
            "code_scales": Source((rows, inputs // BLOCK), torch.bfloat16),
        }

    def store(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The stored tensors, from those of `requantise`."""
        return regroup(codes, self.bits, 8), scales

    def pack(self, stream: Tensor, scales: Tensor, /, *more: Tensor) -> tuple[Tensor, Tensor]:
        return pack_codes(regroup(stream, 8, self.bits), self.bits), pack_scales(scales)

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // 16, groups, 8, 2, dtype=torch.bfloat16)

    def finish_dummy(self, words: Tensor, scales: Tensor, size: float) -> None:
        scales.fill_(size / levels_of(torch.arange(2**self.bits), self.bits).square().mean().sqrt().item())


FORMS: dict[QuantFormat, Form] = {
    form.packing: form
    for form in (BlockFp8("fp8"), Awq("awq"), Mxfp4("mxfp4"), Rotated("rotated3"), Rotated("rotated2"))
}


def _awq_rows(words: Tensor) -> Tensor:
    """[n, rows / 8] as uint8 [rows, n]. From the lowest nibble, a word has rows 0, 2, 4, 6, 1, 3, 5, 7."""
    octets = words.view(torch.uint8).view(len(words), -1, 2, 2)
    return torch.stack([octets & 15, octets >> 4], -1).permute(1, 3, 4, 2, 0).flatten(0, 3)

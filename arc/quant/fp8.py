"""FP8 weights: e4m3 codes [rows, inputs], times a scale for each block, row or tensor."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.context import Fp8Activations
from arc.types.layouts import BLOCK, STRIP_ROWS, WeightLayout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.formats.fp8_inputs import round_inputs
    from arc.kernels.formats.weight_layout import Matrix, interleave_codes, interleave_scales
    from arc.weights.load import Source

import_on_use(__name__)


def fp8_name(spelling: str, weights_only: bool) -> str:
    return f"{spelling}-w8a16" if weights_only else spelling


class Fp8(QuantMethod):
    """Its layout, and so its kernel, depends on whether the inputs are rounded to FP8 too."""

    name: str
    precision = "fp8"
    fp8_inputs_layout: WeightLayout
    unread = ("input_scale",)  # inputs that are rounded get scales of their own, for each token

    def __init__(self, weights_only: bool = False) -> None:
        """With `weights_only`, the checkpoint was made to be run on inputs that are not rounded."""
        self.asks_for_fp8_inputs, self.needs_declaring = not weights_only, weights_only
        self.name = fp8_name(self.name, weights_only)

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("weight") == "F8_E4M3"

    def with_activations(self, mode: Fp8Activations) -> QuantMethod:
        if mode == "off" or (mode == "auto" and not self.asks_for_fp8_inputs):
            return self
        method = copy.copy(self)
        method.layout, method.rounds_inputs = self.fp8_inputs_layout, True
        return method

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        words.view(torch.uint8).bitwise_and_(0xBF)  # all below 2, which leaves out NaN
        scales.fill_(rms / 0.6)


class BlockFp8(Fp8):
    """A scale for each 128 x 128 block."""

    name = "fp8"
    layout: WeightLayout = "fp8"
    fp8_inputs_layout = "w8a8_blocks"
    scale_bytes = 4 / BLOCK
    grain = (BLOCK, BLOCK)
    scale_name = "weight_scale_inv"  # a multiplier, despite its name

    def held_as(self, rows: int, inputs: int) -> QuantMethod | None:
        if rows % BLOCK == inputs % BLOCK == 0:
            return self
        return PARTIAL_BLOCKS if rows % STRIP_ROWS == 0 else None

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs), torch.float8_e4m3fn),
            self.scale_name: Source((math.ceil(rows / BLOCK), math.ceil(inputs / BLOCK)), torch.float32),
        }

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, scales = stored[0].view(torch.uint8), stored[1]
        return codes if self.rounds_inputs else interleave_codes(codes, 8), scales

    def dequantise(self, *stored: Tensor) -> Tensor:
        codes, scales = stored
        blocks = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return codes.float() * blocks[: len(codes), : codes.shape[1]]  # the last blocks may be partial

    def empty(self, rows: int, inputs: int) -> Matrix:
        matrix = super().empty(rows, inputs)
        if self.rounds_inputs:
            return matrix._replace(weight=torch.empty(rows, inputs, dtype=torch.uint8))
        return matrix

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // BLOCK, groups, dtype=torch.float32)


class CompressedBlockFp8(BlockFp8):
    """The same, as compressed-tensors spells it."""

    name, scale_name = "fp8-block", "weight_scale"


class PartialBlockFp8(BlockFp8):
    """How either is held where the sides are not whole blocks: each row has its own copy of the scales."""

    name = layout = "fp8_groups"
    scale_bytes = 4

    def is_stored(self, stored_type: StoredType) -> bool:
        return False

    def with_activations(self, mode: Fp8Activations) -> QuantMethod:
        return self  # the kernels for FP8 inputs need whole blocks

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        words, scales = super().repack(*stored)
        return words, interleave_scales(scales.repeat_interleave(BLOCK, 0)[: len(stored[0])])

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // STRIP_ROWS, groups, STRIP_ROWS, dtype=torch.float32)


class RowFp8(Fp8):
    """A scale for each row, to which `--quantize fp8` rounds. Its sides may have any size."""

    name = "fp8_rows"
    layout, fp8_inputs_layout = "fp8_rows", "w8a8_rows"
    scale_bytes = 0
    requantises = True

    def is_stored(self, stored_type: StoredType) -> bool:
        return not self.requantises and super().is_stored(stored_type)

    def overhead(self, inputs: int) -> float:
        return 4 / inputs

    def held_as(self, rows: int, inputs: int) -> QuantMethod | None:
        return self

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs), torch.float8_e4m3fn),
            "weight_scale": Source((rows, 1), torch.float32),
        }

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, scales = stored
        return codes.view(torch.uint8), scales.expand(len(codes), 1)

    def dequantise(self, *stored: Tensor) -> Tensor:
        codes, scales = stored
        return codes.float() * scales

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        rounded = round_inputs(weight, weight.shape[1])
        return rounded.codes.view(torch.float8_e4m3fn), rounded.scales.T

    def empty(self, rows: int, inputs: int) -> Matrix:
        scales = torch.empty(rows, 1, dtype=torch.float32)
        return Matrix(torch.empty(rows, inputs, dtype=torch.uint8), scales, self.layout)


class ChannelFp8(RowFp8):
    """A checkpoint that has a scale for each row."""

    name = "fp8-channel"
    requantises = False


class TensorFp8(ChannelFp8):
    """One scale. It is held for each row, since the parts of a fused projection each have their own."""

    name = "fp8-tensor"

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return super().sources(rows, inputs) | {"weight_scale": Source((), torch.float32)}


PARTIAL_BLOCKS = PartialBlockFp8()
FP8 = [BlockFp8(), PARTIAL_BLOCKS, RowFp8()]
FP8 += [kind(only) for kind in (CompressedBlockFp8, ChannelFp8, TensorFp8) for only in (False, True)]

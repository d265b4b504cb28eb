"""FP8 weights: e4m3 codes [rows, inputs], times a scale for each block or for each row."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, ClassVar

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.context import Fp8Activations
from arc.types.layouts import BLOCK, WeightLayout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.gemm.fp8_inputs import round_inputs
    from arc.kernels.gemm.weight_layout import Matrix, interleave_codes
    from arc.weights.load import Source

import_on_use(__name__)


class Fp8(QuantMethod):
    """Its layout, and so its kernel, depends on whether the inputs are rounded to FP8 too."""

    fp8_inputs_layout: WeightLayout
    asks_for_fp8_inputs = True  # whether the checkpoint was made to be run so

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

    name = quant_method = "fp8"
    layout, fp8_inputs_layout = "fp8", "w8a8_blocks"
    scale_bytes = 4 / BLOCK
    settings: ClassVar = {
        "fmt": ("e4m3", "e4m3"),
        "weight_block_size": (None, [BLOCK, BLOCK]),
        "activation_scheme": ("dynamic", "dynamic"),
    }

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("weight") == "F8_E4M3"

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs), torch.float8_e4m3fn),
            "weight_scale_inv": Source((math.ceil(rows / BLOCK), math.ceil(inputs / BLOCK)), torch.float32),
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


class RowFp8(Fp8):
    """A scale for each row, to which `--quantize fp8` rounds. Its sides may have any size."""

    name = "fp8_rows"
    layout, fp8_inputs_layout = "fp8_rows", "w8a8_rows"
    scale_bytes = 0  # four for each row, about a thousandth
    side_multiple = 1
    requantises = True

    def is_stored(self, stored_type: StoredType) -> bool:
        return False

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs), torch.float8_e4m3fn),
            "weight_scale": Source((rows, 1), torch.float32),
        }

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, scales = stored
        return codes.view(torch.uint8), scales

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        codes, scales, _ = round_inputs(weight, weight.shape[1])
        return codes.view(torch.float8_e4m3fn), scales.T

    def empty(self, rows: int, inputs: int) -> Matrix:
        scales = torch.empty(rows, 1, dtype=torch.float32)
        return Matrix(torch.empty(rows, inputs, dtype=torch.uint8), scales, self.layout)

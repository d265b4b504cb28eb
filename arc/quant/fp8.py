"""FP8 weights with a scale for each block."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.layouts import BLOCK

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.gemm.weight_layout import interleave_codes
    from arc.weights.load import Source

import_on_use(__name__)


class BlockFp8(QuantMethod):
    """e4m3 codes [rows, inputs], times one scale per 128 x 128 block."""

    name = quant_method = "fp8"
    layout = "fp8"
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
        codes, scales = stored
        return interleave_codes(codes.view(torch.uint8), 8), scales

    def dequantise(self, *stored: Tensor) -> Tensor:
        codes, scales = stored
        blocks = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return codes.float() * blocks[: len(codes), : codes.shape[1]]  # the last blocks may be partial

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // BLOCK, groups, dtype=torch.float32)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        words.bitwise_and_(~0x40404040)  # all below 2, which leaves out NaN
        scales.fill_(rms / 0.6)

"""MXFP4 weights, as DeepSeek V4 stores its routed experts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.layouts import BLOCK

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.formats.weight_layout import (
        e2m1_values,
        interleave_codes,
        interleave_scales,
        move_e2m1_bits,
        nibbles_of,
        powers_of_two,
    )
    from arc.weights.load import Source

import_on_use(__name__)

GROUP_SIZE = 32  # inputs that share a scale


class Mxfp4(QuantMethod):
    """e2m1 codes, the earlier input in a byte's low nibble, times an E8M0 scale for every 32 inputs."""

    name = "mxfp4"
    layout = "mxfp4"
    precision = "mxfp4"
    scale_bytes = 4
    grain = (1, GROUP_SIZE)

    def held_as(self, rows: int, inputs: int) -> QuantMethod | None:
        return None if inputs % BLOCK else super().held_as(rows, inputs)

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("weight") == "I8"

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "weight": Source((rows, inputs // 2), torch.int8),
            "weight_scale_inv": Source((rows, inputs // GROUP_SIZE), torch.float8_e8m0fnu),
        }

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, scales = (tensor.view(torch.uint8) for tensor in stored)
        words = move_e2m1_bits(interleave_codes(nibbles_of(codes), 4))
        return words, interleave_scales(scales.view(torch.int32))

    def dequantise(self, *stored: Tensor) -> Tensor:
        codes, scales = stored
        groups = e2m1_values(nibbles_of(codes)).unflatten(1, (-1, GROUP_SIZE))
        return (groups * powers_of_two(scales)[..., None]).flatten(1)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scales.view(torch.uint8).fill_(127 + round(math.log2(rms / 2.9)))

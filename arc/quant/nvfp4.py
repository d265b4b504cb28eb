"""NVFP4 weights, as ModelOpt and compressed-tensors store them. Their inputs keep the model's dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.errors import ArcError
from arc.types.layouts import BLOCK, NVFP4_GROUP

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.formats.weight_layout import (
        interleave_codes,
        interleave_scales,
        move_e2m1_bits,
        nibbles_of,
        nvfp4_values,
        pad_columns,
    )
    from arc.weights.load import Source

import_on_use(__name__)

# In the kernels one 16-bit factor both scales a code and mends its exponent. It overflows from this scale up.
SCALE_LIMIT = 3.9


class Nvfp4(QuantMethod):
    """e2m1 codes, times an e4m3 scale for every 16 inputs, times a global scale. This is ModelOpt's spelling.

    The global scale is held for each row, since the parts of a fused projection each have their own.
    """

    name = "nvfp4"
    layout = "nvfp4"
    precision = "fp4"
    scale_bytes = BLOCK / NVFP4_GROUP
    row_bytes = 4
    grain = (1, NVFP4_GROUP)
    unread: tuple[str, ...] = ("input_scale",)
    codes_name, global_name = "weight", "weight_scale_2"

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type(self.codes_name) == "U8"

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            self.codes_name: Source((rows, inputs // 2), torch.uint8),
            "weight_scale": Source((rows, inputs // NVFP4_GROUP), torch.float8_e4m3fn),
            self.global_name: Source((), torch.float32),
        }

    def multiplier(self, global_scale: Tensor) -> Tensor:
        return global_scale

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, block_scales, global_scale = stored
        multiplier = self.multiplier(global_scale)
        if codes.is_cuda:
            check_range(block_scales, multiplier)
        blocks = pad_columns(block_scales.view(torch.uint8), BLOCK // NVFP4_GROUP).view(torch.int32)
        scales = torch.cat([blocks, multiplier.view(torch.int32).expand(len(codes), 1)], 1)
        return move_e2m1_bits(interleave_codes(nibbles_of(codes), 4)), interleave_scales(scales)

    def dequantise(self, *stored: Tensor) -> Tensor:
        codes, block_scales, global_scale = stored
        return nvfp4_values(nibbles_of(codes), block_scales, self.multiplier(global_scale))

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return super().empty_scales(rows, 2 * groups + 1)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scales.bitwise_and_(0x07070707).add_(0x38383838)  # from 1 to 2
        scales[:, -1].view(torch.float32).fill_(rms / 4.3)


class Nvfp4PackQuantized(Nvfp4):
    """compressed-tensors' spelling, in which the global scale divides."""

    name = "nvfp4-pack-quantized"
    unread = ("input_global_scale",)
    codes_name, global_name = "weight_packed", "weight_global_scale"

    def multiplier(self, global_scale: Tensor) -> Tensor:
        return 1 / global_scale


def check_range(block_scales: Tensor, multiplier: Tensor) -> None:
    """Refuses scales that the kernels would misread."""
    low, high = (float(each) for each in block_scales.float().aminmax())
    if not (low >= 0 and (largest := max(high, 1) * abs(float(multiplier))) < SCALE_LIMIT):
        found = f"reach {largest:.3g}" if low >= 0 else "are negative or NaN"
        raise ArcError(f"its NVFP4 scales {found}; on a GPU they must be from 0 to {SCALE_LIMIT}")

"""4-bit integer weights, as AWQ, GPTQ and compressed-tensors store them. All three are held in one layout."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.layouts import BLOCK, INT4_GROUPS, WeightLayout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.formats.weight_layout import interleave_codes, interleave_scales, nibbles_of, pad_columns
    from arc.weights.load import Source

import_on_use(__name__)


def int4_name(spelling: str, group_size: int) -> str:
    return spelling if group_size == BLOCK else f"{spelling}-g{group_size}"


class Int4(QuantMethod):
    """A weight is (code - zero) * scale, with a zero and a scale for each group of a row's inputs."""

    precision = "int4"

    def __init__(self, spelling: str, layout: WeightLayout) -> None:
        self.layout, self.group_size = layout, INT4_GROUPS[layout]
        self.name = int4_name(spelling, self.group_size)
        self.scale_bytes = 4 * BLOCK / self.group_size
        self.grain = (8, self.group_size)

    @abstractmethod
    def unpack(self, *stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes [rows, inputs], and the zeros and scales [rows, groups]."""

    def groups(self, inputs: int) -> int:
        return math.ceil(inputs / self.group_size)

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, zeros, scales = self.unpack(*stored)
        scales_with_zeros = pad_columns(scales.view(torch.int32) & -16 | zeros, BLOCK // self.group_size)
        return interleave_codes(codes, 4), interleave_scales(scales_with_zeros)

    def dequantise(self, *stored: Tensor) -> Tensor:
        codes, zeros, scales = self.unpack(*stored)
        group = torch.arange(codes.shape[1], device=codes.device) // self.group_size
        return (codes.float() - zeros[:, group]) * scales[:, group]

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return super().empty_scales(rows, groups * BLOCK // self.group_size)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scale = torch.tensor(rms / 4.6, dtype=torch.float32)
        scales.bitwise_and_(1).add_(7 + (int(scale.view(torch.int32)) & -16))  # zeros of 7 and 8


class Awq(Int4):
    """Codes and zeros are packed along the rows. From its lowest nibble, a word has rows 0 2 4 6 1 3 5 7."""

    def __init__(self, layout: WeightLayout) -> None:
        super().__init__("awq", layout)

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("qweight") is not None

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "qweight": Source((inputs, rows // 8), torch.int32),
            "scales": Source((self.groups(inputs), rows), torch.float32),
            "qzeros": Source((self.groups(inputs), rows // 8), torch.int32),
        }

    def unpack(self, *stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def by_row(words: Tensor) -> Tensor:
            return nibbles_of(words).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)

        codes, scales, zeros = stored
        return by_row(codes), by_row(zeros), scales.T


class Gptq(Int4):
    """Codes are packed along the inputs, and zeros along the rows. Version 1 stores each zero less one."""

    needs_declaring = True  # the tensors do not show the version

    def __init__(self, layout: WeightLayout, version: int) -> None:
        super().__init__("gptq" if version == 1 else "gptq_v2", layout)
        self.zero_offset = 1 if version == 1 else 0

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("qweight") is not None

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "qweight": Source((inputs // 8, rows), torch.int32),
            "scales": Source((self.groups(inputs), rows), torch.float32),
            "qzeros": Source((self.groups(inputs), rows // 8), torch.int32),
        }

    def implied(self, rows: int, inputs: int) -> dict[str, Tensor]:
        """Inputs in their own order; and the bias that AutoGPTQ gave to projections without one."""
        groups = torch.arange(inputs, dtype=torch.int32, device="cpu") // self.group_size
        return {"g_idx": groups, "bias": torch.zeros(rows, dtype=torch.float32, device="cpu")}

    def unpack(self, *stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales, zeros = stored
        return nibbles_of(codes.T), (nibbles_of(zeros).T + self.zero_offset) & 15, scales.T


class PackQuantized(Int4):
    """Codes are packed along the inputs, and zeros along the rows. If symmetric, every zero is 8."""

    unread = ("weight_shape",)

    def __init__(self, layout: WeightLayout, symmetric: bool) -> None:
        super().__init__("pack-quantized" if symmetric else "pack-quantized-asym", layout)
        self.symmetric = symmetric

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("weight_packed") == "I32"

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        sources = {
            "weight_packed": Source((rows, inputs // 8), torch.int32),
            "weight_scale": Source((rows, self.groups(inputs)), torch.float32),
        }
        if not self.symmetric:
            sources["weight_zero_point"] = Source((math.ceil(rows / 8), self.groups(inputs)), torch.int32)
        return sources

    def unpack(self, *stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, scales = stored[:2]
        if self.symmetric:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        else:
            zeros = nibbles_of(stored[2].T).T[: len(codes)]
        return nibbles_of(codes), zeros, scales


INT4 = [
    method
    for layout in INT4_GROUPS
    for method in (
        Awq(layout),
        Gptq(layout, version=1),
        Gptq(layout, version=2),
        PackQuantized(layout, symmetric=True),
        PackQuantized(layout, symmetric=False),
    )
]

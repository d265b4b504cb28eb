"""AWQ's 4-bit integer weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.layouts import BLOCK

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.gemm.weight_layout import interleave_codes, interleave_scales
    from arc.weights.load import Source

import_on_use(__name__)


class Awq(QuantMethod):
    """4-bit codes [inputs, rows], less a zero and times a scale that are both [inputs / 128, rows]."""

    name = quant_method = "awq"
    layout = "awq"
    scale_bytes = 4
    transposed = True
    settings: ClassVar = {
        "bits": (4, 4),
        "group_size": (BLOCK, BLOCK),
        "zero_point": (True, True),
        "version": ("gemm", "gemm"),
    }

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("qweight") is not None

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "qweight": Source((inputs, rows // 8), torch.int32),
            "scales": Source((inputs // BLOCK, rows), torch.float32),
            "qzeros": Source((inputs // BLOCK, rows // 8), torch.int32),
        }

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, scales, zeros = stored
        scales_with_zeros = scales.T.view(torch.int32) & -16 | _nibbles(zeros)
        return interleave_codes(_nibbles(codes), 4), interleave_scales(scales_with_zeros)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scale = torch.tensor(rms / 4.6, dtype=torch.float32)
        scales.bitwise_and_(1).add_(7 + (int(scale.view(torch.int32)) & -16))  # zeros of 7 and 8


def _nibbles(words: Tensor) -> Tensor:
    """Unpacks [n, rows / 8] to uint8 [rows, n]. From its lowest nibble, a word has rows 0 2 4 6 1 3 5 7."""
    octets = words.view(torch.uint8).view(len(words), -1, 2, 2)
    return torch.stack([octets & 15, octets >> 4], -1).permute(1, 3, 4, 2, 0).flatten(0, 3)

"""Arc's own format for routed experts, at 3 or 2 bits a weight. docs/experts.md defines it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from arc.quant.method import QuantMethod, StoredType
from arc.system.lazy import import_on_use
from arc.types.errors import ArcError
from arc.types.layouts import BLOCK, WeightLayout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from arc.kernels.gemm.weight_layout import interleave_codes, interleave_scales, rotation
    from arc.kernels.kv_quant.page_format import levels_of, quantise_reference, regroup
    from arc.weights.load import Source

import_on_use(__name__)

CONFIG_KEY = "arc_experts"  # under which `arc convert` notes the format in config.json
FORMAT = "arc-experts/1"
REFITS = 3


class Rotated(QuantMethod):
    """Lloyd-Max codes of each rotated group of 128. The stored order owes nothing to the kernels' layout."""

    scale_bytes = 2
    requantises = True

    def __init__(self, layout: WeightLayout) -> None:
        self.name = self.layout = layout

    def held_as(self, rows: int, inputs: int) -> QuantMethod | None:
        return None if rows % BLOCK or inputs % BLOCK else self

    def is_stored(self, stored_type: StoredType) -> bool:
        return stored_type("codes") is not None

    def sources(self, rows: int, inputs: int) -> dict[str, Source]:
        return {
            "codes": Source((rows, inputs * self.bits // 8), torch.uint8),
            "code_scales": Source((rows, inputs // BLOCK), torch.bfloat16),
        }

    def repack(self, *stored: Tensor) -> tuple[Tensor, ...]:
        codes, scales = stored
        return interleave_codes(regroup(codes, 8, self.bits), self.bits), interleave_scales(scales)

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        codes, scales = requantise(weight, self.bits)
        return regroup(codes, self.bits, 8), scales

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // 16, groups, 8, 2, dtype=torch.bfloat16)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scales.fill_(rms / levels_of(torch.arange(2**self.bits), self.bits).square().mean().sqrt().item())


ROTATED = {3: Rotated("rotated3"), 2: Rotated("rotated2")}  # by the value of --expert-bits


def requantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Rounds a matrix to uint8 codes [rows, inputs] and bfloat16 scales [rows, inputs / 128].

    The rotation makes any group nearly Gaussian, which the codebook is made for, so no calibration is needed.
    """
    groups = weight.float().unflatten(1, (-1, BLOCK))
    rotated = groups @ rotation(weight.device, torch.float32) * BLOCK**-0.5
    codes, scales = quantise_reference(rotated, bits, REFITS)
    return codes.flatten(1), scales.bfloat16()


def saved_expert_bits(config: Mapping[str, Any], model_id: str = "the model") -> int | None:
    """The bits of the experts, if `arc convert` wrote this config.json."""
    if (saved := config.get(CONFIG_KEY)) is None:
        return None
    if (found := saved.get("format") if isinstance(saved, dict) else saved) != FORMAT:
        raise ArcError(f"the experts of {model_id} have the format {found!r}; this Arc reads {FORMAT!r}")
    bits = saved.get("bits") if isinstance(saved, dict) else None
    if not isinstance(bits, int) or bits not in ROTATED:
        raise ArcError(f"the config.json of {model_id} has a damaged {CONFIG_KEY}: its bits are {bits!r}")
    return bits

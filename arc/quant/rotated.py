"""Arc's own formats for routed experts, at 3 or 2 bits a weight. docs/experts.md defines them."""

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

    from arc.kernels.formats import trellis
    from arc.kernels.formats.viterbi import nearest_codes
    from arc.kernels.formats.weight_layout import interleave_codes, interleave_scales, rotate
    from arc.kernels.kv_quant.page_format import levels_of, quantise_reference, regroup
    from arc.weights.load import Source

import_on_use(__name__)

CONFIG_KEY = "arc_experts"  # under which `arc convert` notes the format in config.json
REFITS = 3


class Rotated(QuantMethod):
    """Lloyd-Max codes of each rotated group of 128. The stored order owes nothing to the kernels' layout.

    The rotation makes any group nearly Gaussian, which the codebook is made for, so no calibration is needed.
    """

    code, format = "scalar", "arc-experts/1"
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
        return self._interleave(regroup(codes, 8, self.bits)), interleave_scales(scales)

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        return self.stored(*self._round_groups(rotate(weight)))

    def stored(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        """The stored tensors of uint8 codes [rows, groups, 128] and their scales [rows, groups]."""
        return regroup(codes.flatten(1), self.bits, 8), scales.bfloat16()

    def joint_columns(self, device: torch.device) -> Tensor:
        """The columns of a group [sets, columns] whose codes must be chosen together."""
        return torch.arange(BLOCK, device=device)[:, None]

    def round_joint(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest codes and their levels, for values of unit variance on one set of `joint_columns`."""
        levels = levels_of(torch.arange(2**self.bits, device=values.device), self.bits)
        codes = (values - levels).abs().argmin(1, keepdim=True)
        return codes.byte(), levels[codes]

    def _round_groups(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The codes of rotated groups, and the scales under which their products are unbiased."""
        return quantise_reference(groups, self.bits, REFITS)

    def _interleave(self, codes: Tensor) -> Tensor:
        return interleave_codes(codes, self.bits)

    def empty_scales(self, rows: int, groups: int) -> Tensor:
        return torch.empty(rows // 16, groups, 8, 2, dtype=torch.bfloat16)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scales.fill_(rms / levels_of(torch.arange(2**self.bits), self.bits).square().mean().sqrt().item())


class Trellis(Rotated):
    """The same groups and tensors, but a weight's level depends on its neighbours' codes too."""

    code, format = "trellis", "arc-experts/2"

    def joint_columns(self, device: torch.device) -> Tensor:
        return trellis.run_columns(device)

    def round_joint(self, values: Tensor) -> tuple[Tensor, Tensor]:
        codes = nearest_codes(trellis.to_runs(values), self.bits)
        return trellis.from_runs(codes), trellis.from_runs(trellis.run_levels(codes, self.bits))

    def _round_groups(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        squares = groups.square().mean(2, keepdim=True)
        runs = trellis.tiles_to_runs(groups * squares.clamp_min(1e-30).rsqrt())
        codes = nearest_codes(runs.flatten(0, 2), self.bits).view(runs.shape)
        levels = trellis.runs_to_tiles(trellis.run_levels(codes, self.bits)).view(groups.shape)
        overlaps = (groups * levels).mean(2).clamp_min(1e-30)
        return trellis.runs_to_tiles(codes).view(groups.shape), squares[..., 0] / overlaps

    def _interleave(self, codes: Tensor) -> Tensor:
        return trellis.interleave_runs(codes, self.bits)

    def finish_dummy(self, words: Tensor, scales: Tensor, rms: float) -> None:
        scales.fill_(rms)


# By the values of --expert-code and --expert-bits.
EXPERT_CODES: dict[str, dict[int, Rotated]] = {
    "scalar": {3: Rotated("rotated3"), 2: Rotated("rotated2")},
    "trellis": {3: Trellis("trellis3"), 2: Trellis("trellis2")},
}
EXPERT_BITS = (3, 2)


def config_entry(method: Rotated) -> dict[str, Any]:
    """What a config.json holds under `CONFIG_KEY`."""
    return {"format": method.format, "bits": method.bits}


def saved_experts(config: Mapping[str, Any], model_id: str = "the model") -> Rotated | None:
    """The format of the experts, if `arc convert` wrote this config.json."""
    if (saved := config.get(CONFIG_KEY)) is None:
        return None
    formats = {method.format: by_bits for by_bits in EXPERT_CODES.values() for method in by_bits.values()}
    found = saved.get("format") if isinstance(saved, dict) else saved
    if not isinstance(found, str) or found not in formats:
        known = " and ".join(map(repr, formats))
        raise ArcError(f"the experts of {model_id} have the format {found!r}; this Arc reads {known}")
    bits = saved.get("bits") if isinstance(saved, dict) else None
    if not isinstance(bits, int) or bits not in EXPERT_BITS:
        raise ArcError(f"the config.json of {model_id} has a damaged {CONFIG_KEY}: its bits are {bits!r}")
    return formats[found][bits]

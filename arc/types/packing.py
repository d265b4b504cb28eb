"""The quantised weight formats, as far as a config.json tells of them."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from arc.types.errors import ArcError

QuantFormat = Literal["fp8", "awq", "mxfp4", "rotated3", "rotated2"]

BLOCK = 128  # every side of a packed matrix is a multiple of this
BITS: dict[QuantFormat, int] = {"fp8": 8, "awq": 4, "mxfp4": 4, "rotated3": 3, "rotated2": 2}
# Arc's own formats, by the value of `--expert-bits` that requantises a model's routed experts to them.
ROTATED: dict[int, QuantFormat] = {3: "rotated3", 2: "rotated2"}
# Under this key of a model's config stands `Requantised`: `arc convert` writes it, and the engine adds it.
EXPERTS_KEY = "arc_experts"
EXPERTS_FORMAT = "arc-experts/1"
_SCALE_BYTES = {"fp8": 4 / BLOCK, "awq": 4, "mxfp4": 4, "rotated3": 2, "rotated2": 2}  # per row and group
# Per key of `quantization_config`: what its absence means, and the one value that is supported.
_SETTINGS: dict[str, dict[str, tuple[object, object]]] = {
    "fp8": {
        "fmt": ("e4m3", "e4m3"),
        "weight_block_size": (None, [BLOCK, BLOCK]),
        "activation_scheme": ("dynamic", "dynamic"),
    },
    "awq": {
        "bits": (4, 4),
        "group_size": (BLOCK, BLOCK),
        "zero_point": (True, True),
        "version": ("gemm", "gemm"),
    },
}


class Requantised(Struct, frozen=True):
    format: str
    bits: Literal[2, 3]

    @property
    def packing(self) -> QuantFormat:
        return ROTATED[self.bits]


def bytes_each(packing: QuantFormat) -> float:
    return BITS[packing] / 8 + _SCALE_BYTES[packing] / BLOCK


def read_packing(config: Mapping[str, Any]) -> QuantFormat | None:
    """The format of the layers' projections. Embeddings, the head, norms and routers are never packed."""
    if not (given := config.get("quantization_config")):
        return None
    if (method := given.get("quant_method")) not in _SETTINGS:
        raise ArcError(f"quantization_config: the method is {method}; supported: {', '.join(_SETTINGS)}")
    for key, (default, supported) in _SETTINGS[method].items():
        if str(value := given.get(key, default)).lower() != str(supported).lower():
            raise ArcError(f"quantization_config: {method} with {key} = {value}; supported: {supported}")
    for module in given.get("modules_to_not_convert") or ():
        if not str(module).endswith(("lm_head", "embed_tokens", "norm", "gate")):
            raise ArcError(
                f"quantization_config leaves {module} unquantised; supported: all projections in one format"
            )
    return method

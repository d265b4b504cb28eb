"""The quantised weight formats, as far as a config.json tells of them."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from arc.types.errors import ArcError

Packing = Literal["fp8", "awq"]

BLOCK = 128  # every side of a packed matrix is a multiple of this
_BYTES_EACH = {"fp8": 1 + 4 / BLOCK**2, "awq": 0.5 + 4 / BLOCK}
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


class PackedWeights(Struct, frozen=True):
    """Those of a model's parameters that stay in one packed format."""

    name: str
    bytes_each: float  # scales and zeros included
    parameters: int
    parameters_per_step: int


def packed_weights(packing: Packing | None, parameters: int, per_step: int) -> tuple[PackedWeights, ...]:
    return (PackedWeights(packing, _BYTES_EACH[packing], parameters, per_step),) if packing else ()


def read_packing(config: Mapping[str, Any]) -> Packing | None:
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

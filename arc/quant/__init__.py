"""One module for each weight format. Importing them does not import torch."""

from collections.abc import Mapping
from typing import Any

from arc.quant.awq import Awq
from arc.quant.fp8 import BlockFp8, RowFp8
from arc.quant.method import QuantMethod, Unquantised
from arc.quant.mxfp4 import Mxfp4
from arc.quant.rotated import ROTATED

METHODS: dict[str | None, QuantMethod] = {
    method.name: method for method in (Unquantised(), BlockFp8(), RowFp8(), Awq(), Mxfp4(), *ROTATED.values())
}
QUANTIZE = {"fp8": RowFp8.name}  # the format that each value of --quantize rounds to


def declared_method(config: Mapping[str, Any]) -> QuantMethod:
    """The method that a config.json's `quantization_config` names; unquantised if it names no known one."""
    declared = config.get("quantization_config")
    found = (each for each in METHODS.values() if isinstance(declared, dict) and each.is_declared(declared))
    return next(found, METHODS[None])

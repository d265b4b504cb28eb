"""Reads a `quantization_config`, in each tool's spelling, into the format of each module."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from arc.quant.declared.base import Declared, Unsupported
from arc.quant.declared.compressed_tensors import read_compressed_tensors
from arc.quant.declared.modelopt import read_modelopt
from arc.quant.declared.uniform import read_awq, read_fp8, read_gptq
from arc.types.errors import ArcError

READERS: dict[str, Callable[[Mapping[str, Any]], Declared]] = {  # by `quant_method`
    "fp8": read_fp8,
    "awq": read_awq,
    "gptq": read_gptq,
    "compressed-tensors": read_compressed_tensors,
    "modelopt": read_modelopt,
}


def quant_method_of(config: Mapping[str, Any]) -> str | None:
    """The `quant_method` of a config.json; None if it is not quantised."""
    if not (settings := config.get("quantization_config")):
        return None
    if not isinstance(settings, dict):
        return str(settings)
    return str(settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "unnamed"))


def declared_formats(config: Mapping[str, Any]) -> Declared:
    """What a config.json says of its weights. Refuses a variant that cannot be read, by its key."""
    name, settings = quant_method_of(config), config.get("quantization_config")
    if name not in READERS or not isinstance(settings, dict):
        return Declared(None)
    try:
        declared = READERS[name]({key: value for key, value in settings.items() if value is not None})
        for rule in declared.rules:
            re.compile(rule.pattern)
    except Unsupported as refusal:
        raise ArcError(f"quantization_config: {name} with {refusal}") from None
    except msgspec.ValidationError as error:
        raise ArcError(f"Arc cannot read this quantization_config: {error}") from None
    except re.error as error:
        raise ArcError(f"quantization_config: {error.pattern!r} is no regular expression: {error}") from None
    return declared

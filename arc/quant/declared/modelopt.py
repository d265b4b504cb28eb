"""The config of NVIDIA's ModelOpt, from config.json or from hf_quant_config.json."""

from collections.abc import Mapping
from typing import Any

import msgspec

from arc.quant.declared.base import EVERY_MODULE, FP4_INPUTS, STATIC_INPUTS, Declared, require, rules_for
from arc.types.context import Rule
from arc.types.layouts import NVFP4_GROUP

FORMATS = {  # by `quant_algo`
    "FP8": "fp8-tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
NOTICES: dict[str | None, str] = {"FP8": STATIC_INPUTS, "NVFP4": FP4_INPUTS}


class Layer(msgspec.Struct):
    quant_algo: str | None = None  # none if only the cache was calibrated
    group_size: int | None = None


class Config(Layer):
    """Its `config_groups` are not read: they can contradict `quantized_layers`, which is right."""

    quantized_layers: dict[str, Layer] = {}
    ignore: list[str] = []
    exclude_modules: list[str] = []  # what hf_quant_config.json calls `ignore`


def read_modelopt(settings: Mapping[str, Any]) -> Declared:
    config = msgspec.convert(settings.get("quantization", settings), Config)
    rules = rules_for(config.ignore + config.exclude_modules, None)
    if config.quant_algo == "MIXED_PRECISION":
        layers = list(config.quantized_layers.values())
        modules: dict[str | None, list[str]] = {}
        for name, layer in config.quantized_layers.items():
            modules.setdefault(_format(layer), []).append(name)
        for weight_format, names in modules.items():
            rules += rules_for(names, weight_format)
    else:
        layers = [config]
        rules.append(Rule(EVERY_MODULE, _format(config)))
    return Declared.by_rules(
        rules, (NOTICES[each.quant_algo] for each in layers if each.quant_algo in NOTICES)
    )


def _format(layer: Layer) -> str | None:
    if layer.quant_algo is None:
        return None
    require("quant_algo", layer.quant_algo, *FORMATS)
    if (weight_format := FORMATS[layer.quant_algo]) == "nvfp4":
        require("group_size", layer.group_size or NVFP4_GROUP, NVFP4_GROUP)
    return weight_format

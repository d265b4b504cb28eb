"""The configs that name one format, and then its exceptions: `fp8`, `awq` and `gptq`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from arc.quant.declared.base import FP4_INPUTS, STATIC_INPUTS, Declared, int4_format, require, rules_for
from arc.types.context import Rule
from arc.types.layouts import BLOCK


class Fp8Config(msgspec.Struct):
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None
    activation_scheme: str = "dynamic"
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []
    # ModelOpt requantises the experts of such a checkpoint, and leaves its `quant_method` standing.
    moe_quant_algo: str | None = None
    quant_algo: str | None = None


class AwqConfig(msgspec.Struct):
    bits: int = 4
    group_size: int = BLOCK
    zero_point: bool = True
    version: str = "gemm"
    modules_to_not_convert: list[str] = []


class GptqConfig(msgspec.Struct):
    bits: int = 4
    group_size: int = BLOCK
    desc_act: bool = False
    format: str = "gptq"
    checkpoint_format: str | None = None  # the older name of `format`
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    lm_head: bool = False
    modules_to_not_convert: list[str] = []
    modules_in_block_to_quantize: list[list[str]] = []
    dynamic: dict[str, dict[str, Any]] = {}  # other settings by pattern; after "-:", no quantisation


def read_fp8(settings: Mapping[str, Any]) -> Declared:
    config = msgspec.convert(settings, Fp8Config, strict=False)
    require("fmt", config.fmt.lower(), "e4m3")
    require("weight_block_size", config.weight_block_size, [BLOCK, BLOCK], None)
    require("activation_scheme", config.activation_scheme, "dynamic", "static")
    # AutoFP8 gives a scheme and no blocks. With neither key, transformers takes blocks of 128.
    usual = "fp8-tensor" if "activation_scheme" in settings and not config.weight_block_size else "fp8"
    notices = (STATIC_INPUTS,) if config.activation_scheme == "static" else ()
    rules = rules_for(config.modules_to_not_convert + config.ignored_layers, None)
    if config.moe_quant_algo is None:
        require("quant_algo", config.quant_algo, None)
        return Declared(usual, tuple(rules), notices)
    require("moe_quant_algo", config.moe_quant_algo, "NVFP4")
    experts = Rule(r"(?!mtp\.).*\.experts\.", "nvfp4")  # an MTP block keeps those that it had
    return Declared(usual, (*rules, experts), (*notices, FP4_INPUTS))


def read_awq(settings: Mapping[str, Any]) -> Declared:
    config = msgspec.convert(settings, AwqConfig, strict=False)
    require("bits", config.bits, 4)
    require("zero_point", config.zero_point, True)
    require("version", config.version.lower(), "gemm")
    return Declared(int4_format("awq", config.group_size), (*rules_for(config.modules_to_not_convert, None),))


def read_gptq(settings: Mapping[str, Any]) -> Declared:
    config = msgspec.convert(settings, GptqConfig, strict=False)
    usual, rules = _gptq_format(config), rules_for(config.modules_to_not_convert, None)
    for pattern, changes in config.dynamic.items():
        if pattern.startswith("-:"):
            rules.append(Rule(pattern.removeprefix("-:"), None))
        else:
            changed = msgspec.convert({**settings, **changes}, GptqConfig, strict=False)
            rules.append(Rule(pattern.removeprefix("+:"), _gptq_format(changed)))
    rules += rules_for(["lm_head"] if config.lm_head else [], usual)
    if listed := [name for names in config.modules_in_block_to_quantize for name in names]:
        return Declared.by_rules(rules + rules_for(listed, usual))
    return Declared(usual, tuple(rules))


def _gptq_format(config: GptqConfig) -> str:
    spelling = (config.checkpoint_format or config.format).lower()
    require("bits", config.bits, 4)
    require("desc_act (g_idx)", config.desc_act, False)
    require("checkpoint_format", spelling, "gptq", "gptq_v2")
    require("is_marlin_format", config.is_marlin_format, False)
    require("pack_dtype", config.pack_dtype, "int32")
    require("rotation", config.rotation, None)
    return int4_format(spelling, config.group_size)

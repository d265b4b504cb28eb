"""The config of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from arc.quant.declared.base import (
    EVERY_MODULE,
    FP4_INPUTS,
    STATIC_INPUTS,
    Declared,
    Unsupported,
    int4_format,
    require,
)
from arc.quant.fp8 import fp8_name
from arc.types.context import Rule, first_rule
from arc.types.layouts import BLOCK, NVFP4_GROUP


class Arguments(msgspec.Struct):
    """How one kind of tensor is quantised."""

    num_bits: int = 8
    type: str | None = None
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None


class Group(msgspec.Struct):
    targets: list[str]
    weights: Arguments | None = None  # none in a group that only calibrates the cache
    input_activations: Arguments | None = None
    output_activations: Arguments | None = None
    format: str | None = None


class Config(msgspec.Struct):
    config_groups: dict[str, Group] = {}
    format: str | None = None
    ignore: list[str] = []
    transform_config: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}


def read_compressed_tensors(settings: Mapping[str, Any]) -> Declared:
    config = msgspec.convert(settings, Config)
    if config.transform_config:
        raise Unsupported("transform_config", "{...}", ["none"])
    if config.sparsity_config:  # llm-compressor used to note the share of zeros even in dense weights
        require("sparsity_config.format", config.sparsity_config.get("format"), "dense")
    formats: dict[str, str] = {}  # by target
    notices = []
    for group in config.config_groups.values():
        if group.weights:
            weight_format = _format(group, group.weights, group.format or config.format)
            formats |= dict.fromkeys(group.targets, weight_format)
            if weight_format.startswith("nvfp4") and group.input_activations:
                notices.append(FP4_INPUTS)
            elif group.input_activations and not group.input_activations.dynamic:
                notices.append(STATIC_INPUTS)

    # Of a module's targets its own name wins, then the first pattern in the alphabet, then its class.
    rules = _named(config.ignore, None)
    rules += [Rule(entry.removeprefix("re:"), None) for entry in config.ignore if entry.startswith("re:")]
    for each in dict.fromkeys(formats.values()):
        rules += _named((target for target in formats if formats[target] == each), each)
    rules += [Rule(key.removeprefix("re:"), formats[key]) for key in sorted(formats) if key.startswith("re:")]
    table = first_rule((*rules, Rule(EVERY_MODULE, formats.get("Embedding"))), "model.embed_tokens")
    if table and table.format:
        raise Unsupported("targets", "the embedding table", ["Linear modules"])
    if "Linear" in formats:
        rules.append(Rule(EVERY_MODULE, formats["Linear"]))
    return Declared.by_rules(rules, notices)


def _named(entries: Iterable[str], weight_format: str | None) -> list[Rule]:
    """A name means that module alone: `ignore` can list the parent of modules that are quantised."""
    names = [re.escape(entry) for entry in entries if not entry.startswith("re:")]
    return [Rule(f"({'|'.join(names)})$", weight_format)] if names else []


def _format(group: Group, weights: Arguments, stored_as: str | None) -> str:
    require(
        "format", stored_as, "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized"
    )
    if weights.actorder not in (None, False, "weight", "static"):
        raise Unsupported("actorder (g_idx)", weights.actorder, ["weight", "static", "none"])
    if group.output_activations:
        raise Unsupported("output_activations", "{...}", ["none"])
    if stored_as == "pack-quantized":
        require("num_bits", weights.num_bits, 4)
        require("type", weights.type or "int", "int")
        require("strategy", weights.strategy or "group", "group")
        if group.input_activations:
            raise Unsupported("input_activations for 4-bit integers", "{...}", ["none"])
        return int4_format(stored_as if weights.symmetric else f"{stored_as}-asym", weights.group_size)
    require("type", weights.type or "float", "float")
    require("symmetric", weights.symmetric, True)
    if stored_as == "nvfp4-pack-quantized":
        require("num_bits", weights.num_bits, 4)
        require("group_size", weights.group_size or NVFP4_GROUP, NVFP4_GROUP)
        return stored_as
    require("num_bits", weights.num_bits, 8)
    require("strategy", strategy := weights.strategy or "tensor", "tensor", "channel", "block")
    if strategy == "block":
        require("block_structure", weights.block_structure, [BLOCK, BLOCK])
    if inputs := group.input_activations:
        require("input_activations", f"{inputs.type}{inputs.num_bits}", "float8")
    return fp8_name(f"fp8-{strategy}", weights_only=inputs is None)

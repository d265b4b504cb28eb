"""What the readers of a `quantization_config` give, and the parts that they share."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from arc.quant.int4 import int4_name
from arc.types.context import Rule
from arc.types.layouts import INT4_GROUPS

EVERY_MODULE = ""  # as a rule's pattern
FP4_INPUTS = "the checkpoint asks for 4-bit inputs to its NVFP4 weights; Arc keeps them in --dtype"
STATIC_INPUTS = "input_scale is skipped: where Arc rounds inputs to FP8, each token gets scales of its own"


class Declared(NamedTuple):
    """The formats that a config gives a checkpoint's modules."""

    usual: str | None  # of the projections of attention and MLPs, where no rule matches
    rules: tuple[Rule, ...] = ()
    notices: tuple[str, ...] = ()

    @classmethod
    def by_rules(cls, rules: Iterable[Rule], notices: Iterable[str] = ()) -> "Declared":
        """A module that no rule matches is not quantised. The last format, as the broadest, is the usual."""
        rules = tuple(rules)
        usual = next((rule.format for rule in reversed(rules) if rule.format), None)
        return cls(usual, (*rules, Rule(EVERY_MODULE, None)), tuple(dict.fromkeys(notices)))


class Unsupported(Exception):
    """A setting whose value Arc cannot serve."""

    def __init__(self, key: str, value: object, supported: Iterable[object]) -> None:
        super().__init__(f"{key} = {value}; supported: {', '.join(map(str, supported))}")


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise Unsupported(key, value, supported)


def int4_format(spelling: str, group_size: int | None) -> str:
    if group_size is None or group_size not in INT4_GROUPS.values():
        raise Unsupported("group_size", group_size, sorted(INT4_GROUPS.values()))
    return int4_name(spelling, group_size)


def rules_for(globs: Iterable[str], weight_format: str | None) -> list[Rule]:
    """Gives a format to some modules and all within them. A name may leave out the modules above it.

    Names match between dots, so that `mlp.gate` is not `mlp.gate_proj`.
    """
    patterns = [re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs]
    return [Rule(rf"(.*\.)?({'|'.join(patterns)})(\.|$)", weight_format)] if patterns else []

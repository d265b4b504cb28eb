"""What a plugin hands over for one model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from arc.chat.format import ChatFormat
from arc.chat.generic import generic_format
from arc.chat.template import Template
from arc.models.spec import ModelSpec
from flags import Flag

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM


@dataclass(frozen=True, kw_only=True)
class Family:
    """`describe` and `build` take the checkpoint's config.json, and raise `ArcError` if they refuse it.

    The engine adds two keys to it: `RANKS_KEY`, and `EXPERTS_KEY` under `--expert-bits`.
    """

    name: str
    model_types: tuple[str, ...]
    describe: Callable[[Mapping[str, Any]], ModelSpec]  # must not import torch
    build: Callable[[Mapping[str, Any]], "CausalLM"]  # called on the meta device
    quantisations: tuple[str, ...] = ()  # the values of `quant_method` that it reads; others are refused
    parallel: bool = False  # its blocks are given the config's `Ranks`; if not, `--tp` is refused
    chat: Callable[[Template], ChatFormat] = generic_format  # given the checkpoint's template, if any
    ring_pin: Flag[bool] | None = None  # while this flag is off, the model's rings resize; see `Ring`

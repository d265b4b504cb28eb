"""What a plugin hands over for one model family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from arc.chat.format import ChatFormat
from arc.chat.generic import generic_format
from arc.chat.template import Template
from arc.compat import released
from arc.models.spec import ModelSpec
from flags import FlagSet

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM


@released
@dataclass(frozen=True, kw_only=True)
class Family:
    """A model family.

    `describe` and `build` take a config.json and a `BuildContext`, and raise `ArcError` if they refuse them.
    """

    name: str
    model_types: tuple[str, ...]
    describe: Callable[..., ModelSpec]  # must not import torch
    build: Callable[..., "CausalLM"]  # called on the meta device, with the context active
    quantisations: tuple[str, ...] | None = None  # if given, every other `quant_method` is refused
    parallel: bool = False  # all its modules can be split among ranks; if not, `--tp` is refused
    chat: Callable[[Template], ChatFormat] = generic_format  # given the checkpoint's template, if any
    adjust_flags: Callable[[FlagSet], FlagSet] | None = None  # overrides its flags that others decide

"""What a plugin hands over for one model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from arc.types.model import ModelSpec

if TYPE_CHECKING:
    from arc.layers.model import CausalLM


@dataclass(frozen=True, kw_only=True)
class Family:
    """Both callables take the checkpoint's config.json, and raise `ArcError` for what they cannot serve."""

    name: str
    model_types: tuple[str, ...]
    describe: Callable[[Mapping[str, Any]], ModelSpec]  # must not import torch
    build: Callable[[Mapping[str, Any]], "CausalLM"]  # called on the meta device

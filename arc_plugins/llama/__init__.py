"""Llama 2 and 3, and models of the same shape such as SmolLM2."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from arc.plugins import hookimpl
from arc.plugins.family import Family
from arc_plugins.llama.chat import chat_format
from arc_plugins.llama.config import LlamaConfig

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM


def _build(config: Mapping[str, Any]) -> "CausalLM":
    from arc_plugins.llama.model import Llama

    return Llama(LlamaConfig.read(config))


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="llama",
            model_types=("llama",),
            quantisations=("fp8", "awq"),
            describe=lambda config: LlamaConfig.read(config).spec(),
            build=_build,
            parallel=True,
            chat=chat_format,
        )
    )

"""Qwen3: the dense models and the mixtures of experts."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from arc.plugins import hookimpl
from arc.plugins.family import Family
from arc_plugins.qwen3.chat import chat_format
from arc_plugins.qwen3.config import read_config

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM


def _build(config: Mapping[str, Any]) -> "CausalLM":
    from arc_plugins.qwen3.model import Qwen3

    return Qwen3(read_config(config))


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="qwen3",
            model_types=("qwen3", "qwen3_moe"),
            quantisations=("fp8", "awq"),
            describe=lambda config: read_config(config).spec(),
            build=_build,
            parallel=True,
            chat=chat_format,
        )
    )

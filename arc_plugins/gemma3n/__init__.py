"""Gemma 3n, for text."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from arc.plugins import hookimpl
from arc.plugins.family import Family
from arc_plugins.gemma3n.config import read_config

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM


def _build(config: Mapping[str, Any]) -> "CausalLM":
    from arc_plugins.gemma3n.model import Gemma3n

    return Gemma3n(read_config(config))


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="gemma3n",
            model_types=("gemma3n", "gemma3n_text"),
            describe=lambda config: read_config(config).spec(),
            build=_build,
            parallel=True,
        )
    )

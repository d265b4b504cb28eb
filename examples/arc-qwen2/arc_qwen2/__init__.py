from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from arc.plugins import hookimpl
from arc.plugins.family import Family
from arc_qwen2.config import Qwen2Config

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM


def build(config: Mapping[str, Any]) -> "CausalLM":
    from arc_qwen2.model import Qwen2  # only now, since it imports torch

    return Qwen2(Qwen2Config.read(config))


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="qwen2",
            model_types=("qwen2",),
            quantisations=("fp8", "awq"),
            describe=lambda config: Qwen2Config.read(config).spec(),
            build=build,
            parallel=True,
        )
    )

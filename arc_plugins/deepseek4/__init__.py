"""DeepSeek V4."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from arc.plugins import hookimpl
from arc.plugins.family import Family
from arc_plugins.deepseek4.chat import chat_format
from arc_plugins.deepseek4.config import V4Config
from flags import Flag
from flags.flip import Flip

if TYPE_CHECKING:
    from arc.models.causal_lm import CausalLM

XS_PIN_WINDOW = Flag(
    name="ARC_V4_XS_PIN_WINDOW",
    default=True,
    help="Hold DeepSeek V4's compressor window at one constant width.",
    explanation=(
        "Each compressor keeps recent raw rows, to finish its group and to survive a rollback: at most 24 at "
        "ratio 4 and 144 at ratio 128. On, the buffer is allocated once at that width. Off, it holds only "
        "what the running sequences need, and is resized as tokens arrive. The results are bit-identical. "
        "Graph capture pins it whatever this flag says."
    ),
    counter="pinned_steps",
    flip=Flip(cell="uniform B=32", both_arms="ARC_CUDA_GRAPHS=0"),
)


def _build(config: Mapping[str, Any]) -> "CausalLM":
    from arc_plugins.deepseek4.model import DeepseekV4

    return DeepseekV4(V4Config.read(config))


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="deepseek4",
            model_types=("deepseek_v4",),
            describe=lambda config: V4Config.read(config).spec(),
            build=_build,
            parallel=True,
            chat=chat_format,
            quantisations=("fp8",),
            ring_pin=XS_PIN_WINDOW,
        )
    )


@hookimpl
def arc_register_flags(register: Callable[[Flag[Any]], None]) -> None:
    register(XS_PIN_WINDOW)

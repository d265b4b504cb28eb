"""DeepSeek V4."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.deepseek4.chat import chat_format
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.pin import XS_PIN_WINDOW, pin_for_graphs
from flags import Flag

if TYPE_CHECKING:
    from arc_plugins.deepseek4.model import DeepseekV4

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="deepseek4",
            model_types=("deepseek_v4",),
            describe=lambda config, context: V4Config.read(config, context).spec(),
            build=lambda config, context: DeepseekV4(V4Config.read(config, context)),
            parallel=True,
            chat=chat_format,
            quantisations=("fp8",),
            adjust_flags=pin_for_graphs,
        )
    )


@hookimpl
def arc_register_flags(register: Callable[[Flag[Any]], None]) -> None:
    register(XS_PIN_WINDOW)

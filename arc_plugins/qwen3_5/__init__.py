"""Qwen3.5, 3.6 and 3.8, for text: the dense models and the mixtures of experts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.qwen3_5.chat import chat_format
from arc_plugins.qwen3_5.config import read_config

if TYPE_CHECKING:
    from arc_plugins.qwen3_5.model import Qwen35

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="qwen3_5",
            model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Qwen35(read_config(config, context)),
            parallel=True,
            chat=chat_format,
        )
    )

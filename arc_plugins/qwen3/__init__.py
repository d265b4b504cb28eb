"""Qwen3: the dense models and the mixtures of experts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.qwen3.chat import chat_format
from arc_plugins.qwen3.config import read_config

if TYPE_CHECKING:
    from arc_plugins.qwen3.model import Qwen3

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="qwen3",
            model_types=("qwen3", "qwen3_moe"),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Qwen3(read_config(config, context)),
            parallel=True,
            chat=chat_format,
        )
    )

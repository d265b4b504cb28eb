"""Gemma 4, for text."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.gemma4.chat import chat_format
from arc_plugins.gemma4.config import read_config

if TYPE_CHECKING:
    from arc_plugins.gemma4.model import Gemma4

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="gemma4",
            model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Gemma4(read_config(config, context)),
            parallel=True,
            chat=chat_format,
        )
    )

"""Mistral and Ministral: the dense text models."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.mistral.chat import chat_format
from arc_plugins.mistral.config import read_config

if TYPE_CHECKING:
    from arc_plugins.mistral.model import Mistral

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="mistral",
            model_types=("mistral", "ministral"),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Mistral(read_config(config, context)),
            parallel=True,
            chat=chat_format,
        )
    )

"""Granite: the dense models and the mixtures of experts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.granite.chat import chat_format
from arc_plugins.granite.config import read_config

if TYPE_CHECKING:
    from arc_plugins.granite.model import Granite

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="granite",
            model_types=("granite", "granitemoe"),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Granite(read_config(config, context)),
            parallel=True,
            chat=chat_format,
        )
    )

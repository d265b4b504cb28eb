"""Qwen2 and Qwen2.5."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.qwen2.config import read_config

if TYPE_CHECKING:
    from arc_plugins.qwen2.model import Qwen2

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="qwen2",
            model_types=("qwen2",),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Qwen2(read_config(config, context)),
            parallel=True,
        )
    )

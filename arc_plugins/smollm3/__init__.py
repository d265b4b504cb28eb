"""SmolLM3."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.smollm3.config import read_config

if TYPE_CHECKING:
    from arc_plugins.smollm3.model import SmolLM3

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="smollm3",
            model_types=("smollm3",),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: SmolLM3(read_config(config, context)),
            parallel=True,
        )
    )

"""Gemma 3n, for text."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.gemma3n.config import read_config

if TYPE_CHECKING:
    from arc_plugins.gemma3n.model import Gemma3n

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="gemma3n",
            model_types=("gemma3n", "gemma3n_text"),
            describe=lambda config, context: read_config(config, context).spec(),
            build=lambda config, context: Gemma3n(read_config(config, context)),
            quantisations=(),
            parallel=True,
        )
    )

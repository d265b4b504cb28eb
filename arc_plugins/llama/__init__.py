"""Llama 2 and 3, and models of the same shape such as SmolLM2."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_plugins.llama.chat import chat_format
from arc_plugins.llama.config import LlamaConfig

if TYPE_CHECKING:
    from arc_plugins.llama.model import Llama

import_on_use(__name__)


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="llama",
            model_types=("llama",),
            describe=lambda config, context: LlamaConfig.read(config, context).spec(),
            build=lambda config, context: Llama(LlamaConfig.read(config, context)),
            parallel=True,
            chat=chat_format,
        )
    )

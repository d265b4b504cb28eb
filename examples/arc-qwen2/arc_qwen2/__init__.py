from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_qwen2.config import Qwen2Config

if TYPE_CHECKING:
    from arc_qwen2.model import Qwen2

import_on_use(__name__)  # so the model, and torch with it, is imported only when one is built


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="qwen2",
            model_types=("qwen2",),
            describe=lambda config, context: Qwen2Config.read(config, context).spec(),
            build=lambda config, context: Qwen2(Qwen2Config.read(config, context)),
            parallel=True,
        )
    )

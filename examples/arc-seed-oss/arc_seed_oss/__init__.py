from collections.abc import Callable
from typing import TYPE_CHECKING

from arc.plugins import Family, hookimpl, import_on_use
from arc_seed_oss.config import SeedOssConfig

if TYPE_CHECKING:
    from arc_seed_oss.model import SeedOss

import_on_use(__name__)  # so the model, and torch with it, is imported only when one is built


@hookimpl
def arc_register_families(register: Callable[[Family], None]) -> None:
    register(
        Family(
            name="seed_oss",
            model_types=("seed_oss",),
            describe=lambda config, context: SeedOssConfig.read(config, context).spec(),
            build=lambda config, context: SeedOss(SeedOssConfig.read(config, context)),
            parallel=True,
        )
    )

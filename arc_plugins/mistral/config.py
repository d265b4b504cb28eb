from collections.abc import Mapping
from typing import Any

from arc.plugins import BuildContext, SlidingConfig


def read_config(raw: Mapping[str, Any], context: BuildContext) -> SlidingConfig:
    """Every layer slides, unless `sliding_window` is null or `layer_types` says otherwise."""
    given = {"sliding_window": 4096, **raw, "use_sliding_window": True, "max_window_layers": 0}
    return SlidingConfig.read(given, context)

from collections.abc import Mapping
from typing import Any

from arc.plugins import BuildContext, SlidingConfig


def read_config(raw: Mapping[str, Any], context: BuildContext) -> SlidingConfig:
    return SlidingConfig.read({"sliding_window": 4096, **raw}, context)  # absent is not the same as null

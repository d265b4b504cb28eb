"""Warnings about what requests ask for. A client asks the same each time, so each is logged once."""

from functools import lru_cache

import structlog


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    structlog.get_logger().warning(message)

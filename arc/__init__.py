"""Arc: an LLM inference server whose compressed KV cache is its fast path."""

from typing import TYPE_CHECKING, Any

from arc import compat

if TYPE_CHECKING:
    from arc.api import LLM, Answer, ArcError, BatchError, EngineOptions

__all__ = ["LLM", "Answer", "ArcError", "BatchError", "EngineOptions"]

compat.install()


def __getattr__(name: str) -> Any:
    # Every command imports this package, and most need none of the API.
    if name in __all__:
        from importlib import import_module

        return getattr(import_module("arc.api"), name)
    raise AttributeError(f"module 'arc' has no attribute {name!r}")

"""Starting an engine in a process of its own, where imports are much of a warm start."""

import ctypes
import gc
import threading
from typing import TYPE_CHECKING

from arc.config.resolve import EngineConfig

if TYPE_CHECKING:
    from arc.engine.engine import Engine


def open_engine(config: EngineConfig) -> "Engine":
    """Starts an engine. While it and torch are imported, a thread opens the GPU's context."""
    if config.gpu:
        index = config.launch.local_rank if config.launch else 0
        threading.Thread(target=_open_context, args=[index], daemon=True).start()
    gc.disable()  # imports leave little garbage, but much to search
    try:
        from arc.engine.engine import Engine
    finally:
        gc.enable()
    return Engine(config)


def _open_context(index: int) -> None:
    """Opens the primary context, which torch will use. Torch meets any error again, and reports it."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)

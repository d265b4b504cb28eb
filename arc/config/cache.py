"""Choosing the cache's type and its page size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from arc.cache.stores import CACHE_TYPES, stores_for
from arc.cache.stores.base import CacheSettings
from arc.config.machine import MachineConfig
from arc.config.options import DEFAULT_PAGE_SIZE, PAGE_SIZES, EngineOptions
from arc.models.spec import ModelSpec
from arc.types.errors import UsageError
from arc.types.stream import CacheType, Stream
from flags import TURBOQUANT_KV


@dataclass(frozen=True)
class CacheChoice:
    type: CacheType
    source: Literal["default", "requested"]
    reason: str


def choose_page_size(options: EngineOptions, spec: ModelSpec) -> tuple[int, str]:
    """A page size that suits the model's strides, with the reason if that is not the usual one."""
    asked = options.pa_block_size or DEFAULT_PAGE_SIZE
    multiple = math.lcm(*(stream.page_multiple for stream in spec.streams))
    if asked % multiple == 0:
        return asked, ""
    sizes = [size for size in PAGE_SIZES if size % multiple == 0]
    reason = f"a page must hold whole groups of {multiple} tokens, which this model compresses together"
    if options.pa_block_size or not sizes:
        accepted = ", ".join(map(str, sizes)) or "none"
        raise UsageError(f"--pa-block-size is {asked}, but {reason}; it accepts {accepted}")
    return sizes[0], reason


def cache_obstacle(cache_type: CacheType, streams: Sequence[Stream], page_size: int) -> str | None:
    """Why this cache type cannot hold these streams, if it cannot."""
    stores = stores_for(streams, CacheSettings(cache_type, page_size, itemsize=2))
    return next(filter(None, (store.obstacle() for store in stores.values())), None)


def choose_cache(machine: MachineConfig, spec: ModelSpec | None = None, page_size: int = 0) -> CacheChoice:
    """Chooses the cache type. A request is honoured or refused. `spec` is None if no model is at hand."""
    turboquant, unquantised = CACHE_TYPES["turboquant"], CACHE_TYPES["auto"]
    streams = spec.streams if spec else ()
    proviso = "" if spec else ", if the model's heads allow it"

    if not machine.paged:
        if not machine.flags[TURBOQUANT_KV]:
            reason = "the eager cache is unquantised unless ARC_TURBOQUANT_KV=1"
            return CacheChoice(unquantised, "default", reason)
        asked, request = turboquant, f"{TURBOQUANT_KV.name}=1"
    elif name := machine.options.pa_cache_type:
        asked, request = CACHE_TYPES[name], f"--pa-cache-type {name}"
    elif spec and spec.default_cache_type:
        name, reason = spec.default_cache_type
        return CacheChoice(CACHE_TYPES[name], "default", f"unset means {name} for this model: {reason}")
    elif machine.device == "cpu":
        return CacheChoice(unquantised, "default", "unset means auto on the CPU, and turboquant on a GPU")
    elif obstacle := cache_obstacle(turboquant, streams, page_size):
        return CacheChoice(unquantised, "default", f"unset would mean turboquant on a GPU, but {obstacle}")
    else:
        reason = f"unset means turboquant on a GPU{proviso}; --pa-cache-type auto is unquantised"
        return CacheChoice(turboquant, "default", reason)

    if obstacle := cache_obstacle(asked, streams, page_size):
        raise UsageError(f"{request} cannot be honoured: {obstacle}")
    return CacheChoice(asked, "requested", request + proviso if asked.packed else request)

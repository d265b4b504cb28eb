"""Choosing the cache's type and its page size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from arc.cache.stores import CACHE_TYPES, stores_for
from arc.cache.stores.base import CacheSettings
from arc.config.machine import MachineConfig
from arc.config.options import DEFAULT_PAGE_SIZE, PAGE_SIZES
from arc.models.spec import ModelSpec
from arc.types.errors import UsageError
from arc.types.stream import CacheType, Stream
from flags import TURBOQUANT_KV


@dataclass(frozen=True)
class CacheChoice:
    type: CacheType
    source: Literal["default", "requested"]
    reason: str


def choose_page_size(machine: MachineConfig, spec: ModelSpec) -> tuple[int, str]:
    """A page size that suits the model and the GPU, with the reason if that is not the usual one."""
    given = machine.options.pa_block_size
    multiple = math.lcm(*(stream.page_multiple for stream in spec.streams))
    most = _largest_page(machine, spec)
    asked, sizes = given or DEFAULT_PAGE_SIZE, [n for n in PAGE_SIZES if n % multiple == 0 and n <= most]
    if asked in sizes:
        return asked, ""
    reason = f"a page must hold whole groups of {multiple} tokens, which this model compresses together"
    if asked > most:
        reason = "this GPU has too little shared memory for TurboQuant to pack more of this model's heads"
    if given or not sizes:
        accepted = ", ".join(map(str, sizes)) or "none"
        raise UsageError(f"--pa-block-size is {asked}, but {reason}; it accepts {accepted}")
    return min(sizes, key=lambda size: abs(size - asked)), reason


def _largest_page(machine: MachineConfig, spec: ModelSpec) -> int:
    """Packing rotates a page of one head in shared memory, in float32."""
    wanted = CACHE_TYPES[machine.options.pa_cache_type or "turboquant"]
    widest = max((stream.head_dim for stream in spec.streams if stream.row == "heads"), default=1)
    if machine.gpu and wanted.packed and 4 * widest * DEFAULT_PAGE_SIZE > machine.gpu.shared_bytes:
        return machine.gpu.shared_bytes // (4 * widest)
    return max(PAGE_SIZES)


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

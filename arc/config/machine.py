"""The choices that need no model: the device, the ranks, the flags, and which of the two caches is in use."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from arc.config.options import EngineOptions
from arc.distributed.launch import Launch
from arc.models.spec import ModelSpec
from arc.plugins.discovery import all_families, all_flags, failures, foreign_flags
from arc.plugins.family import Family
from arc.system.gpu import Gpu, NoGpu, usable_gpu
from arc.types.errors import UsageError
from arc.types.ranks import Ranks
from arc.types.stream import CACHE_TYPES, DEFAULT_PAGE_SIZE, PAGE_SIZES, CacheType, Stream, why_not_packed
from flags import CUDA_GRAPHS, TURBOQUANT_KV, FlagError, FlagSet


@dataclass(frozen=True, kw_only=True)
class Setup:
    options: EngineOptions
    device: Literal["cpu", "cuda"]
    device_reason: str
    gpu: Gpu | None
    ranks: Ranks
    launch: Launch | None  # None unless the ranks were started for this process
    flags: FlagSet
    paged: bool
    page_size: int
    warnings: tuple[str, ...]
    # These depend on the model: see `suit_model`.
    page_size_reason: str = ""
    pinned: bool = True
    unused_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class CacheChoice:
    type: CacheType
    source: Literal["default", "requested"]
    reason: str


def resolve_setup(options: EngineOptions, environ: Mapping[str, str] = os.environ) -> Setup:
    options.check()
    try:
        flags = FlagSet.read(all_flags(), environ, options.file_flags)
    except FlagError as error:
        raise UsageError(str(error)) from None
    warnings = [*failures(), *flags.warnings]

    launch = Launch.read(environ)
    gpu, device_reason = _choose_gpu(options, environ, launch.local_rank if launch else 0)
    if gpu is None:
        if options.pa_memory_fraction is not None:
            raise UsageError(
                "--pa-memory-fraction is a share of a GPU's memory; on the CPU use --pa-memory-mb"
            )
        flags = flags.override(CUDA_GRAPHS, False, "the CPU has no CUDA graphs")
    for family in all_families():
        if flags[CUDA_GRAPHS] and family.ring_pin and not flags[family.ring_pin]:
            reason = f"graph capture needs a constant width; {CUDA_GRAPHS.name}=0 lets it resize"
            flags = flags.override(family.ring_pin, True, reason)

    paged = options.paged_attn != "off"
    if paged:
        reason = "it is for the eager cache (--paged-attn off); the paged cache follows --pa-cache-type"
        # Set to off, it misleads as much as set to on: the paged cache stays TurboQuant.
        if flags.state(TURBOQUANT_KV).requested is not None:
            warnings.append(f"{TURBOQUANT_KV.name} is set but has no effect: {reason}")
        flags = flags.override(TURBOQUANT_KV, False, reason)

    return Setup(
        options=options,
        device="cuda" if gpu else "cpu",
        device_reason=device_reason,
        gpu=gpu,
        ranks=_choose_ranks(options, launch),
        launch=launch,
        flags=flags,
        paged=paged,
        page_size=options.pa_block_size or DEFAULT_PAGE_SIZE,
        warnings=tuple(warnings),
    )


def _choose_ranks(options: EngineOptions, launch: Launch | None) -> Ranks:
    if launch is None:
        return Ranks(0, options.tp or 1, joined=(options.tp or 1) > 1)
    if options.tp not in (None, launch.count):
        raise UsageError(f"--tp is {options.tp}, but torchrun started {launch.count} ranks")
    return Ranks(launch.rank, launch.count, joined=True)


def _choose_gpu(options: EngineOptions, environ: Mapping[str, str], index: int) -> tuple[Gpu | None, str]:
    if options.device == "cpu":
        return None, ""
    try:
        gpu = usable_gpu(environ, index)
    except NoGpu as why:
        if options.device == "cuda":
            raise UsageError(f"--device cuda cannot be honoured: {why}") from None
        return None, str(why)
    return gpu, gpu.name


def suit_model(setup: Setup, family: Family, spec: ModelSpec) -> Setup:
    """Gives pages the size that the model's strides need, and settles which flags bear on it."""
    multiple = math.lcm(*(stream.page_multiple for stream in spec.streams))
    if setup.page_size % multiple:
        sizes = [size for size in PAGE_SIZES if size % multiple == 0]
        reason = f"a page must hold whole groups of {multiple} tokens, which this model compresses together"
        if setup.options.pa_block_size or not sizes:
            accepted = ", ".join(map(str, sizes)) or "none"
            raise UsageError(f"--pa-block-size is {setup.page_size}, but {reason}; it accepts {accepted}")
        setup = replace(setup, page_size=sizes[0], page_size_reason=reason)

    flags, unused = setup.flags, foreign_flags(family)
    if family.ring_pin and not any(stream.ring for stream in spec.streams):
        unused.append(family.ring_pin)
    for flag in unused:
        flags = flags.override(flag, flags[flag], f"{flags.state(flag).reason}; no effect on this model")
    pinned = family.ring_pin is None or flags[family.ring_pin]
    return replace(setup, flags=flags, pinned=pinned, unused_flags=tuple(flag.name for flag in unused))


def packing_obstacle(setup: Setup, streams: tuple[Stream, ...]) -> str | None:
    return next(filter(None, (why_not_packed(stream, setup.page_size) for stream in streams)), None)


def choose_cache(setup: Setup, spec: ModelSpec | None) -> CacheChoice:
    """A request is honoured or refused, never replaced. `spec` is None if the model is not at hand."""
    turboquant, unquantised = CACHE_TYPES["turboquant"], CACHE_TYPES["auto"]
    obstacle = packing_obstacle(setup, spec.streams if spec else ())
    proviso = ", if the model's heads allow it" if spec is None else ""

    if not setup.paged:
        if not setup.flags[TURBOQUANT_KV]:
            return CacheChoice(
                unquantised, "default", "the eager cache is unquantised unless ARC_TURBOQUANT_KV=1"
            )
        asked, request = turboquant, f"{TURBOQUANT_KV.name}=1"
    elif name := setup.options.pa_cache_type:
        asked, request = CACHE_TYPES[name], f"--pa-cache-type {name}"
    elif spec and spec.default_cache_type:
        name, reason = spec.default_cache_type
        return CacheChoice(CACHE_TYPES[name], "default", f"unset means {name} for this model: {reason}")
    elif setup.device == "cpu":
        return CacheChoice(unquantised, "default", "unset means auto on the CPU, and turboquant on a GPU")
    elif obstacle:
        return CacheChoice(unquantised, "default", f"unset would mean turboquant on a GPU, but {obstacle}")
    else:
        reason = f"unset means turboquant on a GPU{proviso}; --pa-cache-type auto is unquantised"
        return CacheChoice(turboquant, "default", reason)

    if asked.packed and obstacle:
        raise UsageError(f"{request} cannot be honoured: {obstacle}")
    return CacheChoice(asked, "requested", request + (proviso if asked.packed else ""))

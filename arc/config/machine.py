"""The choices that need no model: the device, the ranks, the flags, and which of the two caches is in use."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from arc.config.options import EngineOptions
from arc.distributed.launch import Launch
from arc.plugins.discovery import all_families, all_flags, failures
from arc.system.gpu import FP8_CAPABILITY, Gpu, NoGpu, usable_gpu
from arc.types.errors import UsageError
from arc.types.ranks import Ranks
from flags import CUDA_GRAPHS, TURBOQUANT_KV, FlagError, FlagSet


@dataclass(frozen=True, kw_only=True)
class MachineConfig:
    options: EngineOptions
    device: Literal["cpu", "cuda"]
    device_reason: str
    gpu: Gpu | None
    ranks: Ranks
    launch: Launch | None  # None unless the ranks were started for this process
    flags: FlagSet
    paged: bool
    warnings: tuple[str, ...]

    @property
    def has_fp8_arithmetic(self) -> bool:
        return self.gpu is not None and self.gpu.capability >= FP8_CAPABILITY


def resolve_machine(
    options: EngineOptions, environ: Mapping[str, str] = os.environ, gpu: Gpu | None = None
) -> MachineConfig:
    """Makes the choices for this machine, or for one that had this `gpu`."""
    options.check()
    try:
        flags = FlagSet.read(all_flags(), environ, options.file_flags)
    except FlagError as error:
        raise UsageError(str(error)) from None
    warnings = [*failures(), *flags.warnings]

    launch = Launch.read(environ)
    gpu, device_reason = (
        (gpu, gpu.name) if gpu else _choose_gpu(options, environ, launch.local_rank if launch else 0)
    )
    if gpu and not gpu.reports_memory:
        warnings.append(
            f"the driver gives no memory figures for the {gpu.name}, so sizes are checked against the host's "
            "memory; if the two share it, leave the host enough with --pa-memory-fraction"
        )
    if gpu is None:
        if options.pa_memory_fraction is not None:
            raise UsageError(
                "--pa-memory-fraction is a share of a GPU's memory; on the CPU use --pa-memory-mb"
            )
        flags = flags.override(CUDA_GRAPHS, False, "the CPU has no CUDA graphs")
    for family in all_families():
        if family.adjust_flags:
            flags = family.adjust_flags(flags)

    paged = options.paged_attn != "off"
    if paged:
        reason = "it is for the eager cache (--paged-attn off); the paged cache follows --pa-cache-type"
        # Set to off, it misleads as much as set to on: the paged cache stays TurboQuant.
        if flags.state(TURBOQUANT_KV).requested is not None:
            warnings.append(f"{TURBOQUANT_KV.name} is set but has no effect: {reason}")
        flags = flags.override(TURBOQUANT_KV, False, reason)

    return MachineConfig(
        options=options,
        device="cuda" if gpu else "cpu",
        device_reason=device_reason,
        gpu=gpu,
        ranks=_choose_ranks(options, launch),
        launch=launch,
        flags=flags,
        paged=paged,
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

"""Who else is on the GPU, and how fast its memory is."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arc.bench.guards import Void
from arc.bench.record import Bandwidth
from arc.engine.gpu import Gpu, NoGpu, nvml

MEASURED_READ_RATES = {"NVIDIA H100 80GB HBM3": 3.11e12, "NVIDIA H200": 4.38e12}
# Above what a driver and a desktop hold, and below what a model does.
IDLE_MEMORY_BYTES = 2 << 30
SETTLE_SECONDS = 10.0  # the driver lists a process for a moment after it has ended


@dataclass(frozen=True)
class GpuState:
    processes: int | None  # None if the driver will not list them
    used_bytes: int


class GpuWatch:
    """Counts processes rather than naming them: in a container or VM the driver's ids are not ours."""

    def __init__(self, read: Callable[[], GpuState] | None, unchecked: str | None = None) -> None:
        self.read, self.unchecked = read, unchecked
        self.foreign: str | None = None

    def before_start(self, engines: int) -> None:
        """`engines` is how many of ours are on the GPU, here and below."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while not self.foreign and self._intruder(engines) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.check(engines)

    def after_start(self, engines: int) -> None:
        if self.read and (self.read().processes or 0) < engines:
            self.unchecked = "the driver does not list the benchmark's own engines, so it may hide others"
        self.check(engines)

    def check(self, engines: int) -> None:
        self.foreign = self.foreign or self._intruder(engines)
        if self.foreign:
            raise Void("foreign-process", self.foreign)

    def _intruder(self, engines: int) -> str | None:
        if self.read is None:
            return None
        state = self.read()
        if (state.processes or 0) > engines:
            return f"the GPU had {state.processes} processes, of which the benchmark started {engines}"
        if not engines and state.used_bytes > IDLE_MEMORY_BYTES:
            return f"{state.used_bytes / 1e9:.1f} GB of the GPU's memory were in use before an engine started"
        return None

    @property
    def finding(self) -> str:
        if self.foreign:
            return f"found ({self.foreign})"
        return f"could not be checked ({self.unchecked})" if self.unchecked else "none"


@contextmanager
def watch_gpu(gpu: Gpu) -> Iterator[GpuWatch]:
    with ExitStack() as stack:
        try:
            library = stack.enter_context(nvml())
            device = library.nvmlDeviceGetHandleByUUID(gpu.uuid)
            watch = GpuWatch(lambda: _state(library, device))
        except Exception as error:  # NVML's own errors cannot be named without it
            watch = GpuWatch(None, str(error))
        yield watch


def _state(library: Any, device: Any) -> GpuState:
    processes, used_bytes = None, 0
    with suppress(library.NVMLError):
        # A sandbox may list one process several times.
        processes = len({process.pid for process in library.nvmlDeviceGetComputeRunningProcesses(device)})
    with suppress(library.NVMLError):
        # The second version leaves out what the driver reserves for itself.
        used_bytes = library.nvmlDeviceGetMemoryInfo(device, version=library.nvmlMemory_v2).used
    return GpuState(processes, used_bytes)


def bandwidth_limit(device_name: str, gpu: Gpu | None) -> Bandwidth | None:
    if device_name in MEASURED_READ_RATES:
        return Bandwidth(MEASURED_READ_RATES[device_name], "the read rate measured on this kind of GPU")
    if gpu is None:
        return None
    with suppress(NoGpu), nvml() as library:
        device = library.nvmlDeviceGetHandleByUUID(gpu.uuid)
        hertz = 1e6 * library.nvmlDeviceGetMaxClockInfo(device, library.NVML_CLOCK_MEM)
        if peak := 2 * hertz * library.nvmlDeviceGetMemoryBusWidth(device) / 8:
            return Bandwidth(peak, "arithmetic: twice the memory clock, times the bus width")
    return None


def cpu_name() -> str:
    name = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name}, {os.cpu_count()} cores"

"""Who else is on the GPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from arc.bench.driver.guards import Void
from arc.system.gpu import Gpu, nvml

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

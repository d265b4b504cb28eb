"""Who else is on the GPU."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from arc.bench.driver.guards import Void
from arc.system.gpu import Gpu, nvml

# Above what a driver and a desktop hold, and below what a model does.
IDLE_MEMORY_BYTES = 2 << 30
SETTLE_SECONDS = 10.0  # the driver lists a process for a moment after it has ended


class GpuWatch(ExitStack):
    """Watches a GPU for others' processes until it is closed, or else knows why it does not.

    It counts processes rather than naming them: in a container or VM the driver's ids are not ours.
    """

    def __init__(self, count_engines: Callable[[], int]) -> None:
        super().__init__()
        self.count_engines = count_engines  # how many of ours are on the GPU
        self.unchecked: str | None = None
        self.foreign: str | None = None
        self._device: Any = None

    def start(self, gpu: Gpu) -> None:
        try:
            self._nvml = self.enter_context(nvml())
            self._device = self._nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        except Exception as error:  # NVML's own errors cannot be named without it
            self.unchecked = str(error)

    def before_start(self) -> None:
        """Checks the GPU once it has settled."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while not self.foreign and self._intruder() and time.monotonic() < deadline:
            time.sleep(0.05)
        self.check()

    def after_start(self) -> None:
        if self._device is not None and self._processes() < self.count_engines():
            self.unchecked = "the driver does not list the benchmark's own engines, so it may hide others"
        self.check()

    def check(self) -> None:
        self.foreign = self.foreign or self._intruder()
        if self.foreign:
            raise Void("foreign-process", self.foreign)

    def _intruder(self) -> str | None:
        if self._device is None:
            return None
        processes, engines = self._processes(), self.count_engines()
        if processes > engines:
            return f"the GPU had {processes} processes, of which the benchmark started {engines}"
        if not engines and (used := self._used_bytes()) > IDLE_MEMORY_BYTES:
            return f"{used / 1e9:.1f} GB of the GPU's memory were in use before an engine started"
        return None

    def _processes(self) -> int:
        with suppress(self._nvml.NVMLError):
            # A sandbox may list one process several times.
            return len({each.pid for each in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._device)})
        return 0

    def _used_bytes(self) -> int:
        with suppress(self._nvml.NVMLError):
            # The second version leaves out what the driver reserves for itself.
            return self._nvml.nvmlDeviceGetMemoryInfo(self._device, version=self._nvml.nvmlMemory_v2).used
        return 0

    @property
    def finding(self) -> str:
        if self.foreign:
            return f"found ({self.foreign})"
        return f"could not be checked ({self.unchecked})" if self.unchecked else "none"

"""The memory bandwidth that bounds a GPU's decode step."""

from contextlib import suppress

from arc.bench.record import Bandwidth
from arc.system.gpu import Gpu, NoGpu, nvml

MEASURED_READ_RATES = {"NVIDIA H100 80GB HBM3": 3.11e12, "NVIDIA H200": 4.38e12}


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

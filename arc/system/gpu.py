"""Facts about the GPU and the installed torch, found without importing torch."""

import os
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Struct

MIN_CAPABILITY = (8, 0)


class Gpu(Struct, frozen=True, kw_only=True):
    name: str
    uuid: str  # names the same card to NVML and to CUDA, whatever order each lists them in
    memory_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    driver: str
    driver_cuda: tuple[int, int]  # the newest CUDA that the driver runs
    visible: int = 1  # how many GPUs this process could use


class TorchBuild(Struct, frozen=True):
    version: str
    cuda: str | None  # None for a CPU build


class NoGpu(Exception):
    """No GPU can be used. The message says why."""


def torch_build() -> TorchBuild | None:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    facts = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return TorchBuild(facts["__version__"], facts["cuda"])


@contextmanager
def nvml() -> Iterator[Any]:
    """The `pynvml` module, initialised. Its errors become `NoGpu`."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoGpu(f"no NVIDIA driver answers ({error})") from None
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise NoGpu(f"the NVIDIA driver reports: {error}") from None
    finally:
        pynvml.nvmlShutdown()


def visible_gpu(environ: Mapping[str, str] = os.environ, index: int = 0) -> Gpu:
    """One of the GPUs that CUDA_VISIBLE_DEVICES leaves; a lone process uses the first. Raises `NoGpu`."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    with nvml() as library:
        cards = [library.nvmlDeviceGetHandleByIndex(i) for i in range(library.nvmlDeviceGetCount())]
        if not cards:
            raise NoGpu("the NVIDIA driver sees no GPU")
        names = map(str, range(len(cards))) if visible is None else visible.split(",")
        devices = []
        for name in names:
            if not (found := _find_device(library, cards, name.strip())):
                break  # as CUDA does
            devices.append(found)
        if not devices:
            raise NoGpu(f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU")
        device, card = devices[index % len(devices)]  # the resolver refuses more ranks than GPUs
        memory = library.nvmlDeviceGetMemoryInfo(device)
        cuda = library.nvmlSystemGetCudaDriverVersion()
        return Gpu(
            name=library.nvmlDeviceGetName(device),
            uuid=library.nvmlDeviceGetUUID(device),
            memory_bytes=memory.total,
            free_bytes=memory.free,
            capability=tuple(library.nvmlDeviceGetCudaComputeCapability(card)),
            driver=library.nvmlSystemGetDriverVersion(),
            driver_cuda=(cuda // 1000, cuda % 1000 // 10),
            visible=len(devices),
        )


def _find_device(library: Any, cards: list[Any], name: str) -> tuple[Any, Any] | None:
    """The device that an entry of CUDA_VISIBLE_DEVICES names, and the card that it is or is a part of."""
    if name.startswith("MIG-"):
        device = library.nvmlDeviceGetHandleByUUID(name)
        return device, library.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    if name.startswith("GPU-"):
        cards = [card for card in cards if library.nvmlDeviceGetUUID(card).startswith(name)]
    else:
        cards = cards[int(name) :] if name.isdecimal() else []
    return (cards[0], cards[0]) if cards else None


def usable_gpu(environ: Mapping[str, str] = os.environ, index: int = 0) -> Gpu:
    """The visible GPU, if the kernels and the installed torch can drive it. Raises `NoGpu`."""
    gpu = visible_gpu(environ, index)
    if gpu.capability < MIN_CAPABILITY:
        raise NoGpu(f"there is a GPU ({gpu.name}), but the kernels need compute capability 8.0 or newer")
    build = torch_build()
    if build is None or build.cuda is None:
        raise NoGpu(f"there is a GPU ({gpu.name}), but the installed torch is not a CUDA build")
    if int(build.cuda.split(".")[0]) > gpu.driver_cuda[0]:
        raise NoGpu(
            f"there is a GPU ({gpu.name}), but torch {build.version} needs CUDA {build.cuda}, and driver "
            f"{gpu.driver} runs at most {gpu.driver_cuda[0]}.{gpu.driver_cuda[1]}; "
            "install.sh picks a torch that fits"
        )
    return gpu

"""Facts about the GPU and the installed torch, found without importing torch."""

import os
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Struct


class Gpu(Struct, frozen=True, kw_only=True):
    name: str
    uuid: str  # names the same card to NVML and to CUDA, whatever order each lists them in
    memory_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    driver: str
    driver_cuda: tuple[int, int]  # the newest CUDA that the driver runs


class TorchBuild(Struct, frozen=True):
    version: str
    cuda: str | None  # None for a CPU build


class NoGpu(Exception):
    """The message says why."""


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


def visible_gpu(environ: Mapping[str, str] = os.environ) -> Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves, which is the one that Arc uses. Raises `NoGpu`."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    first = "0" if visible is None else visible.split(",")[0].strip()
    with nvml() as library:
        cards = [library.nvmlDeviceGetHandleByIndex(i) for i in range(library.nvmlDeviceGetCount())]
        if not cards:
            raise NoGpu("the NVIDIA driver sees no GPU")
        if first.startswith("MIG-"):
            device = library.nvmlDeviceGetHandleByUUID(first)
            card = library.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
        else:
            if first.startswith("GPU-"):
                cards = [card for card in cards if library.nvmlDeviceGetUUID(card).startswith(first)]
            else:
                cards = cards[int(first) :] if first.isdecimal() else []
            if not cards:
                raise NoGpu(f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU")
            device = card = cards[0]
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
        )


def usable_gpu(environ: Mapping[str, str] = os.environ) -> Gpu:
    """The visible GPU, if the installed torch can drive it. Raises `NoGpu`."""
    gpu = visible_gpu(environ)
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

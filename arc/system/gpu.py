"""Facts about the GPU and the installed torch, found without importing torch."""

import os
import runpy
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Struct

from arc.system.cpu import host_memory_bytes

MIN_CAPABILITY = (8, 0)
FP8_CAPABILITY = (8, 9)  # the first with FP8 tensor cores
BLACKWELL, BLACKWELL_CUDA = (10, 0), (12, 8)  # the first CUDA with code for it


class Gpu(Struct, frozen=True, kw_only=True):
    name: str
    uuid: str  # names the same card to NVML and to CUDA, whatever order each lists them in
    memory_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    driver: str
    driver_cuda: tuple[int, int]  # the newest CUDA that the driver runs
    visible: int = 1  # how many GPUs this process could use
    reports_memory: bool = True  # if not, its memory is taken to be the host's

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program of a kernel may use."""
        kibibytes = 227 if (9, 0) <= self.capability < (12, 0) else 163 if self.capability == (8, 0) else 99
        return kibibytes << 10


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
        device, memory = _with_memory(library, device)
        cuda = library.nvmlSystemGetCudaDriverVersion()
        return Gpu(
            name=library.nvmlDeviceGetName(device),
            uuid=library.nvmlDeviceGetUUID(device),
            memory_bytes=memory.total if memory else host_memory_bytes(),
            free_bytes=memory.free if memory else host_memory_bytes(),
            capability=tuple(library.nvmlDeviceGetCudaComputeCapability(card)),
            driver=library.nvmlSystemGetDriverVersion(),
            driver_cuda=(cuda // 1000, cuda % 1000 // 10),
            visible=len(devices),
            reports_memory=memory is not None,
        )


def _with_memory(library: Any, device: Any) -> tuple[Any, Any | None]:
    """The device that CUDA will use, and its memory figures if NVML gives any.

    A container with a MIG slice may not ask the whole card. A DGX Spark has no memory of its own.
    """
    with suppress(library.NVMLError):
        return device, library.nvmlDeviceGetMemoryInfo(device)
    with suppress(library.NVMLError):
        for index in range(library.nvmlDeviceGetMaxMigDeviceCount(device)):
            with suppress(library.NVMLError):  # no such slice, or another container's
                piece = library.nvmlDeviceGetMigDeviceHandleByIndex(device, index)
                return piece, library.nvmlDeviceGetMemoryInfo(piece)
    return device, None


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
    cuda = tuple(map(int, build.cuda.split(".")))
    if gpu.capability >= BLACKWELL and cuda < BLACKWELL_CUDA:
        raise NoGpu(
            f"there is a GPU ({gpu.name}), but torch {build.version} is built for CUDA {build.cuda}, "
            "which has no code for it; install.sh picks a torch that fits"
        )
    if cuda[0] > gpu.driver_cuda[0]:
        raise NoGpu(
            f"there is a GPU ({gpu.name}), but torch {build.version} needs CUDA {build.cuda}, and driver "
            f"{gpu.driver} runs at most {gpu.driver_cuda[0]}.{gpu.driver_cuda[1]}; "
            "install.sh picks a torch that fits"
        )
    return gpu


def missing_build_tools() -> Iterator[str]:
    """What Triton lacks to compile the C module through which it launches kernels."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield "Triton needs a C compiler to launch kernels: install gcc"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        yield f"Triton needs Python.h to launch kernels: on Debian or Ubuntu, install {package}"

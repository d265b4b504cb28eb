"""Filling a model's tensors, which are already on their device: from a checkpoint, or with dummy values."""

import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from arc.system.progress import progress_bar
from arc.types.errors import ArcError
from arc.types.ranks import ALONE, Cut
from arc.weights.shard import StoredTensor, same_shape

CHUNK_BYTES = 32 * 2**20
MAX_READERS = 8

# These convert into one another. Any other type carries a meaning that a cast would lose.
PLAIN_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = PLAIN_FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Source(NamedTuple):
    """What is read of a stored tensor: all of it, or with a `cut` the part that has this shape."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    cut: Cut | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        axis, ranks, _ = self.cut or Cut(0, ALONE)
        return tuple(size * ranks.count if i == axis else size for i, size in enumerate(self.shape))


class Load(NamedTuple):
    """Fills some of a model's tensors from some of a checkpoint's."""

    sources: dict[str, Source]
    targets: tuple[Tensor, ...]
    # Given the sources in order, on the targets' device. Without it the one source is the one target.
    convert: Callable[..., Iterable[Tensor]] | None = None

    @classmethod
    def copy(cls, name: str, target: Tensor, cut: Cut | None = None) -> "Load":
        return cls({name: Source(tuple(target.shape), target.dtype, cut)}, (target.detach(),))


def check_headers(
    model_id: str, stored: Mapping[str, StoredTensor], loads: Sequence[Load], ignored: Callable[[str], bool]
) -> None:
    """Refuses a checkpoint that lacks a source or holds it in another form, or that has more."""
    sources = {name: source for load in loads for name, source in load.sources.items()}
    problems = [f"{name} is missing" for name in sources if name not in stored]
    for name, tensor in stored.items():
        if (source := sources.get(name)) is None:
            problems += [] if ignored(name) else [f"{tensor.name} is unexpected"]
        elif not same_shape(tensor.shape, source.stored_shape):
            problems.append(f"{tensor.name} has shape {list(tensor.shape)}, not {list(source.stored_shape)}")
        elif DTYPES.get(tensor.dtype) != source.dtype and not (
            tensor.dtype in (*PLAIN_FLOATS, "F8_E8M0") and source.dtype in PLAIN_FLOATS.values()
        ):
            problems.append(
                f"{tensor.name} is stored as {tensor.dtype}, which cannot be read as {source.dtype}"
            )
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ArcError(f"{model_id} does not match its config.json: {'; '.join(problems[:5])}{more}")


def load_weights(stored: Mapping[str, StoredTensor], loads: Sequence[Load]) -> None:
    """Runs loads whose headers have been checked, in threads."""
    reader = Reader(stored)
    sizes = [sum(reader.size(name, source) for name, source in load.sources.items()) for load in loads]
    room = _Room(max(sizes))
    jobs: list[Callable[[], int]] = []
    for load, size in zip(loads, sizes, strict=True):
        if load.convert:
            jobs.append(partial(_convert, reader, load, size, room))
        else:
            ((name, source),) = load.sources.items()
            jobs += reader.chunks(name, source, load.targets[0])
    device = loads[0].targets[0].device
    with (
        progress_bar("Loading weights", sum(sizes)) as advance,
        # A new thread's current GPU is the first, whichever this process uses.
        ThreadPoolExecutor(
            min(MAX_READERS, os.cpu_count() or 1),
            initializer=partial(torch.cuda.set_device, device) if device.type == "cuda" else None,
        ) as pool,
    ):
        for size in pool.map(lambda job: job(), jobs):
            advance(size)


class _Room:
    """Bounds the stored bytes that the threads hold together, so that at most one matrix is held twice."""

    def __init__(self, size: int) -> None:
        self._free, self._changed = size, threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


@torch.inference_mode()
def _convert(reader: "Reader", load: Load, size: int, room: _Room) -> int:
    assert load.convert
    device = load.targets[0].device if load.targets else torch.device("cpu")
    with room.taken(size):
        converted = load.convert(
            *(reader.read(name, source, device) for name, source in load.sources.items())
        )
        for target, values in zip(load.targets, converted, strict=True):
            target.copy_(values.reshape(target.shape))
    return size


class Reader:
    """Reads stored tensors through one pinned buffer a thread, so the host holds only a few chunks."""

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self._stored, self._thread = stored, threading.local()

    def size(self, name: str, source: Source) -> int:
        return self._stored[name].size // (source.cut.ranks.count if source.cut else 1)

    def read(self, name: str, source: Source, device: torch.device) -> Tensor:
        values = torch.empty(source.shape, dtype=source.dtype, device=device)
        for chunk in self.chunks(name, source, values):
            chunk()
        return values

    def chunks(self, name: str, source: Source, target: Tensor) -> Iterator[Callable[[], int]]:
        """Jobs that each copy a run of whole rows, and return its bytes."""
        tensor, target = self._stored[name], torch.atleast_1d(target)
        if not tensor.size:
            return
        cut = source.cut if source.cut and source.cut.ranks.count > 1 else Cut(0, ALONE)
        size, held = self.size(name, source), target.shape[cut.axis]
        # A rank holds some columns of every stored row, or else a run of whole rows.
        stride = size // len(target) * (cut.ranks.count if cut.axis else 1)
        unit = size // held // (len(target) if cut.axis else 1)  # the bytes of such a column, or row
        for first, span in cut.spans(held):
            part = target.narrow(cut.axis, span.start, len(span))
            row_bytes = unit * len(span) if cut.axis else unit
            rows = max(1, CHUNK_BYTES // row_bytes)
            for start in range(0, len(part), rows):
                offset = tensor.offset + first * unit + start * stride
                yield partial(self._copy, tensor, offset, row_bytes, stride, part[start : start + rows])

    @torch.inference_mode()
    def _copy(self, tensor: StoredTensor, offset: int, row_bytes: int, stride: int, target: Tensor) -> int:
        size = len(target) * row_bytes
        if len(getattr(self._thread, "buffer", ())) < size:
            self._thread.buffer = torch.empty(
                size, dtype=torch.uint8, device="cpu", pin_memory=target.is_cuda
            )
        buffer = self._thread.buffer[:size]
        with tensor.path.open("rb") as file:
            if stride == row_bytes:
                file.seek(offset)
                whole = file.readinto(buffer.numpy()) == size
            elif whole := os.fstat(file.fileno()).st_size >= tensor.offset + tensor.size:
                # Some columns of each row. A mapping saves a system call for every one of them.
                mapped = np.memmap(file, np.uint8, "r", offset, (len(target) - 1) * stride + row_bytes)
                np.copyto(
                    buffer.view(-1, row_bytes).numpy(), sliding_window_view(mapped, row_bytes)[::stride]
                )
        if not whole:
            raise ArcError(f"{tensor.path} was truncated while it was being read")
        # The copy blocks, so the buffer is free again when it returns.
        target.copy_(buffer.view(DTYPES[tensor.dtype]).view(target.shape))
        return size


@torch.inference_mode()
def fill_dummy(targets: dict[str, Tensor], seed: int) -> None:
    """Fills in random values, made on the device, at scales that keep activations finite at any depth."""
    for name, target in targets.items():
        # Seeded by name, so that the values do not depend on the order of the tensors.
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
        if not target.is_floating_point():  # any bits: the model gives them a meaning in `finish_dummy`
            target.random_(torch.iinfo(target.dtype).min, None, generator=generator)
        elif target.dim() >= 2:
            target.normal_(0, target.shape[-1] ** -0.5, generator=generator)
        else:
            is_scale = "norm" in name and not name.endswith("bias")
            target.normal_(1 if is_scale else 0, 0.02, generator=generator)

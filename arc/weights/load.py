"""Filling a model's tensors, which are already on their device: from a checkpoint, or with dummy values."""

import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from arc.progress import progress_bar
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint
from arc.weights.shard import StoredTensor, read_header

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


class Conversion(NamedTuple):
    """Makes one target from tensors that a checkpoint stores in another form."""

    sources: dict[str, Tensor]  # by stored name, a meta tensor of the shape and type that `convert` takes
    convert: Callable[..., Tensor]  # given the sources in order, on the target's device


Conversions = Callable[[Mapping[str, StoredTensor]], dict[str, Conversion]]


def load_weights(
    checkpoint: Checkpoint,
    targets: dict[str, Tensor],
    ignored: Callable[[str], bool],
    conversions: Conversions = lambda stored: {},
) -> None:
    """Copies each named tensor into its target. Every header is checked before anything is copied.

    `conversions` sees the headers, and names the targets that are not plain copies.

    Threads read the files in chunks, each through one pinned buffer of its own, so the host never holds more
    than a few chunks however large the model is.
    """
    stored = [tensor for path in checkpoint.weight_files() for tensor in read_header(path)]
    by_name = {tensor.name: tensor for tensor in stored}
    converted = conversions(by_name)
    copied = {name: target for name, target in targets.items() if name not in converted}
    expected = copied | {name: like for each in converted.values() for name, like in each.sources.items()}
    wanted = [tensor for tensor in stored if tensor.name in expected or not ignored(tensor.name)]
    if problems := _mismatches(wanted, expected):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ArcError(
            f"{checkpoint.model_id} does not match its config.json: {'; '.join(problems[:5])}{more}"
        )

    largest = max((size for t in wanted for _, _, size, _ in _chunks(t, expected[t.name])), default=0)
    reader = threading.local()

    @torch.inference_mode()
    def copy(tensor: StoredTensor, offset: int, size: int, target: Tensor) -> int:
        if not hasattr(reader, "buffer"):
            reader.buffer = torch.empty(largest, dtype=torch.uint8, device="cpu", pin_memory=target.is_cuda)
        buffer = reader.buffer[:size]
        with tensor.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer.numpy()) != size:
                raise ArcError(f"{tensor.path} was truncated while it was being read")
        # The copy blocks, so the buffer is free again when it returns.
        target.copy_(buffer.view(DTYPES[tensor.dtype]).view(target.shape))
        return size

    @torch.inference_mode()
    def convert(conversion: Conversion, target: Tensor) -> int:
        sources = {name: torch.empty_like(x, device=target.device) for name, x in conversion.sources.items()}
        size = sum(copy(*chunk) for name, x in sources.items() for chunk in _chunks(by_name[name], x))
        target.copy_(conversion.convert(*sources.values()).reshape(target.shape))
        return size

    plain = [chunk for t in wanted if t.name in copied for chunk in _chunks(t, copied[t.name].detach())]
    jobs = [partial(copy, *chunk) for chunk in plain]
    jobs += [partial(convert, conversion, targets[name].detach()) for name, conversion in converted.items()]
    with (
        progress_bar("Loading weights", sum(tensor.size for tensor in wanted)) as advance,
        ThreadPoolExecutor(min(MAX_READERS, os.cpu_count() or 1)) as pool,
    ):
        for size in pool.map(lambda job: job(), jobs):
            advance(size)


def _mismatches(stored: list[StoredTensor], targets: dict[str, Tensor]) -> list[str]:
    problems = []
    seen: set[str] = set()
    for tensor in stored:
        name, target = tensor.name, targets.get(tensor.name)
        if target is None:
            problems.append(f"{name} is unexpected")
        elif name in seen:
            problems.append(f"{name} is in more than one file")
        elif tensor.shape != tuple(target.shape):
            problems.append(f"{name} has shape {list(tensor.shape)}, not {list(target.shape)}")
        elif DTYPES.get(tensor.dtype) != target.dtype and not (
            tensor.dtype in PLAIN_FLOATS and target.dtype in PLAIN_FLOATS.values()
        ):
            problems.append(f"{name} is stored as {tensor.dtype}, which cannot be read as {target.dtype}")
        seen.add(name)
    return [f"{name} is missing" for name in targets if name not in seen] + problems


def _chunks(tensor: StoredTensor, target: Tensor) -> Iterator[tuple[StoredTensor, int, int, Tensor]]:
    """Runs of whole rows, as (tensor, offset in its file, bytes, destination)."""
    if not tensor.size:
        return
    target = torch.atleast_1d(target)
    row_bytes = tensor.size // len(target)
    rows = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, len(target), rows):
        part = target[start : start + rows]
        yield tensor, tensor.offset + start * row_bytes, len(part) * row_bytes, part


@torch.inference_mode()
def fill_dummy(targets: dict[str, Tensor], seed: int) -> None:
    """Random values, made on the device, at scales that keep activations finite at any depth."""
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

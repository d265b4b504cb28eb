"""Where each tensor lies in a safetensors file."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from arc.types.errors import ArcError


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str  # as safetensors spells it: BF16, F8_E4M3
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size: int  # in bytes


def same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes differ at most in axes of length 1, as tools do over a tensor of scales."""
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def are_identical(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors are the same, byte for byte."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with first.path.open("rb") as ours, second.path.open("rb") as theirs:
        ours.seek(first.offset)
        theirs.seek(second.offset)
        sizes = (min(2**20, first.size - start) for start in range(0, first.size, 2**20))
        return all(ours.read(size) == theirs.read(size) for size in sizes)


def read_header(path: Path) -> list[StoredTensor]:
    try:
        # The library checks the header against the file's length, but does not give out offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except SafetensorError as error:
        # In the hub's cache `path` is a link, and only deleting its target brings a new download.
        raise ArcError(
            f"{path.name} is truncated or damaged ({error}): delete {path.resolve()} and fetch it again"
        ) from None
    except OSError as error:
        raise ArcError(f"cannot read {path}: {error}") from None
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors.append(
            StoredTensor(name, path, entry["dtype"], tuple(entry["shape"]), data_start + start, end - start)
        )
    return tensors


def read_headers(paths: Iterable[Path], rename: Callable[[str], str] = str) -> dict[str, StoredTensor]:
    """Every tensor of these files, under what `rename` makes of its name."""
    stored: dict[str, StoredTensor] = {}
    for tensor in (tensor for path in paths for tensor in read_header(path)):
        if (other := stored.setdefault(rename(tensor.name), tensor)) is not tensor:
            raise ArcError(f"{tensor.name} is stored twice: in {other.path} and in {tensor.path}")
    return stored

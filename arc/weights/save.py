"""Writing tensors as safetensors."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from arc.weights.checkpoint import INDEX_FILE
from arc.weights.shard import read_headers

SHARD_BYTES = 2 * 2**30


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes one file and syncs it, so that a rename after this is safe even if the power fails."""
    path.touch()
    mode = path.stat().st_mode  # what the umask allows; the library would leave the file to its owner alone
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def save_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], written: Iterable[Path] = ()) -> None:
    """Writes shards, holding one at a time, and an index of them and of the shards `written` already."""
    files = {name: tensor.path.name for name, tensor in read_headers(written).items()}
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05}.safetensors"
        save_tensors(folder / name, shard, {"format": "pt"})
        files |= dict.fromkeys(shard, name)
        shard.clear()
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterable[dict[str, Tensor]]:
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name], size = tensor.contiguous(), size + tensor.nbytes
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard

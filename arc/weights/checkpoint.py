"""A model's files, in a folder or on the hub. Nothing here imports torch."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arc.types.errors import ArcError
from arc.weights import hub

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    model_id: str
    folder: Path
    commit: str | None  # every file of a hub model comes from this one; None for a folder
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def open(cls, model_id: str, commit: str | None = None) -> "Checkpoint":
        """Reads the two configs. Weights are fetched only by `weight_files`."""
        if (folder := _as_folder(model_id)) is not None:
            return cls._read(model_id, folder, None)
        if (config := hub.fetch(model_id, "config.json", commit)) is None:
            raise ArcError(f"{model_id} has no config.json; Arc reads models in the Hugging Face layout")
        return cls._read(model_id, config.parent, commit=config.parent.name)

    @classmethod
    def open_local(cls, model_id: str) -> "Checkpoint | None":
        """Like `open`, without the network: None for a hub model whose config is not cached."""
        folder = _as_folder(model_id) or hub.cached_snapshot(model_id)
        return cls._read(model_id, folder, None) if folder else None

    def reopen(self) -> "Checkpoint":
        """Finds this machine's copy of the same files."""
        return self if self.folder.is_dir() else self.open(self.model_id, self.commit)

    @classmethod
    def _read(cls, model_id: str, folder: Path, commit: str | None) -> "Checkpoint":
        if not (folder / "config.json").is_file():
            raise ArcError(f"{folder} has no config.json; Arc reads models in the Hugging Face layout")
        config = read_json(folder / "config.json")
        checkpoint = cls(model_id=model_id, folder=folder, commit=commit, config=config, generation_config={})
        generation = checkpoint.file("generation_config.json")
        return replace(checkpoint, generation_config=read_json(generation)) if generation else checkpoint

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """The end tokens of both configs: chat models often name their end-of-turn token in only one."""
        ids: list[int] = []
        for config in (self.generation_config, self.config, self.config.get("text_config") or {}):
            value = config.get("eos_token_id")
            if isinstance(value, int):
                ids.append(value)
            elif value:
                ids += value
        return tuple(dict.fromkeys(ids))

    def file(self, name: str) -> Path | None:
        """One small file, such as tokenizer.json, or None if the model does not have it."""
        try:
            return self._fetch(name)
        except hub.HubUnreachable as error:
            # A cache filled by another tool does not record which files a model lacks, and must still work.
            import structlog

            structlog.get_logger().warning(f"going on without {name}", reason=str(error))
            return None

    def weight_files(self) -> list[Path]:
        """The safetensors files that the index names, and no others; downloaded if need be."""
        index = None if (self.folder / SINGLE_FILE).is_file() else self.file(INDEX_FILE)
        names = _shard_names(index) if index else [SINGLE_FILE]
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            # Ctrl-C reaches only the main thread, so a lone file is fetched there.
            paths = list(pool.map(self._fetch, names)) if len(names) > 1 else [self._fetch(names[0])]
        if None not in paths:
            return [path for path in paths if path]
        if index:
            raise ArcError(f"{self.model_id} lacks {names[paths.index(None)]}, which {INDEX_FILE} names")
        raise ArcError(
            f"{self.model_id} has neither {SINGLE_FILE} nor {INDEX_FILE}; Arc reads only safetensors. "
            "To run on random weights, pass --dummy-weights"
        )

    def _fetch(self, name: str) -> Path | None:
        if (path := self.folder / name).is_file():
            return path
        return hub.fetch(self.model_id, name, self.commit) if self.commit else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ArcError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ArcError(f"cannot read {path}: it does not hold a JSON object")
    return content


def _as_folder(model_id: str) -> Path | None:
    """The folder that `model_id` names, or None if it may be a hub name."""
    if not model_id.strip():
        raise ArcError("the model's name is empty")
    path = Path(model_id).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise ArcError(f"{model_id} is a file; give the folder that holds config.json and the safetensors")
    if model_id.startswith(("/", ".", "~")):
        raise ArcError(f"the folder {model_id} does not exist")
    return None


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ArcError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ArcError(f"{index} names {name!r}, which is not a file of this model")
    return sorted(set(weight_map.values()))

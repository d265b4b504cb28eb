"""The files under one name: a folder, or one commit on the hub."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from arc.types.errors import ArcError, UsageError
from arc.weights import hub

# Few models lack these, so their absence from the cache is no sign that the model does.
USUAL_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
READ_BYTES = 1 << 20


class MissingFile(ArcError):
    """The repository is there, but the file that it was opened for is not."""


@dataclass(frozen=True, kw_only=True)
class Repository:
    name: str
    folder: Path
    revision: str = "main"
    commit: str | None = None  # every file of a hub model comes from this one; None for a folder
    offline: str | None = None  # why only the cache is read, if so

    @classmethod
    def open(cls, name: str, revision: str | None, needed: str) -> "Repository":
        """Finds a folder, or settles the commit: the hub's, or without an answer from it the cache's."""
        local, revision = cls.open_local(name, revision), revision or "main"
        if local and local.commit is None:
            repository = local
        else:
            try:
                if (commit := hub.current_commit(name, revision, needed)) is None:
                    raise _lacks(name, needed)
                repository = cls(
                    name=name, folder=hub.snapshot(name, commit), revision=revision, commit=commit
                )
            except hub.NoAnswer as why:
                if local is None or not (local.folder / needed).is_file():
                    kind = MissingFile if local else ArcError
                    raise kind(f"{name} is not in the cache, and {why}") from None
                repository = replace(local, offline=str(why))
        if repository.file(needed) is None:
            raise _lacks(name, needed)
        if local is None:
            repository.keep()
        return repository

    @classmethod
    def open_local(cls, name: str, revision: str | None) -> "Repository | None":
        """Like `open`, without the network: None for a hub model that is not cached."""
        if folder := _as_folder(name):
            if revision:
                raise UsageError(f"--revision is for a model on the hub, and {name} is a folder")
            return cls(name=name, folder=folder)
        revision = revision or "main"
        if ".." in revision or revision.startswith("/"):
            raise UsageError(f"--revision is {revision!r}, which is no branch, tag or commit")
        if (commit := hub.cached_commit(name, revision)) is None:
            return None
        folder = hub.snapshot(name, commit)
        return cls(
            name=name, folder=folder, revision=revision, commit=commit, offline="the hub was not asked"
        )

    def reopen(self, needed: str) -> "Repository":
        """Finds this machine's copy of the same files."""
        return self if self.folder.is_dir() else self.open(self.name, self.commit, needed)

    @property
    def is_ahead_of_cache(self) -> bool:
        return self.commit is not None and self.commit != hub.cached_commit(self.name, self.revision)

    def keep(self) -> None:
        """Makes this the commit that a start without the hub will use."""
        if self.commit:
            hub.set_cached_commit(self.name, self.revision, self.commit)

    def file(self, name: str) -> Path | None:
        """One file, downloaded if need be; None if there is none. One that cannot be had is an error."""
        if (path := self.folder / name).is_file():
            return path
        if self.commit is None:
            if path.is_symlink():
                raise ArcError(f"{path} is a link to a file that is gone")
            return None
        if hub.is_known_absent(self.name, self.commit, name):
            return None
        why = self.offline
        if why is None:
            try:
                return hub.download(self.name, self.commit, name)
            except hub.NoAnswer as error:
                why = str(error)
        elif hub.cached_listing(self.name, self.commit) is None:
            # A cache that another tool filled may not record which files a model lacks, and must still work.
            if hub.is_switched_off() or not self._is_expected(name):
                return None
            why += "; if the model has no such file, set HF_HUB_OFFLINE=1"
        raise ArcError(f"{name} of {self.name} is not in the cache, and {why}")

    def has(self, name: str) -> bool:
        """Whether there is such a file, which is not downloaded. Without the hub, whether it is cached."""
        if (self.folder / name).is_file():
            return True
        if self.commit is None or self.offline or hub.is_known_absent(self.name, self.commit, name):
            return False
        try:
            return hub.exists(self.name, self.commit, name)
        except hub.NoAnswer as why:
            raise ArcError(f"cannot tell whether {self.name} has {name}: {why}") from None

    def files(self, folder: str) -> list[Path]:
        """The files of one subfolder, downloaded if need be."""
        names = {f"{folder}/{path.name}" for path in (self.folder / folder).glob("*")}
        if self.commit and not hub.is_known_absent(self.name, self.commit, folder):
            listing = hub.cached_listing(self.name, self.commit)
            if listing is None and not self.offline:
                try:
                    listing = hub.list_folder(self.name, self.commit, folder)
                except hub.NoAnswer as why:
                    raise ArcError(f"{folder} of {self.name} cannot be listed: {why}") from None
            names |= {name for name in listing or () if name.rpartition("/")[0] == folder}
        return [path for name in sorted(names) if (path := self.file(name))]

    def read(self, name: str) -> dict[str, Any]:
        """The object in a JSON file; empty if there is no such file."""
        if (path := self.file(name)) is None:
            return {}
        try:
            content = json.loads(path.read_bytes(), parse_int=_integer)
            msgspec.msgpack.encode(content)  # as other processes will get it
        except (OSError, ValueError, RecursionError) as error:
            raise ArcError(f"cannot read {path}: {error}") from None
        if not isinstance(content, dict):
            raise ArcError(f"cannot read {path}: it does not hold a JSON object")
        return content

    def _is_expected(self, name: str) -> bool:
        if name == "chat_template.jinja":
            return "chat_template" not in self.read("tokenizer_config.json")
        return name in USUAL_FILES


def hash_file(path: Path) -> str:
    """The SHA-256 of a file. The hub's cache names its large files by it, so those are not read."""
    if (blob := path.resolve()).parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while data := file.read(READ_BYTES):
                digest.update(data)
    except OSError as error:
        raise ArcError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()


def _integer(text: str) -> int | float:
    """transformers writes 10^30 for "no limit", which only a float can carry between processes."""
    return int(text) if abs(float(text)) < 2**63 else float(text)


def _lacks(name: str, file: str) -> MissingFile:
    return MissingFile(f"{name} has no {file}; Arc reads the layouts of transformers and PEFT, not GGUF")


def _as_folder(name: str) -> Path | None:
    """The folder of this name, or None if it may be a hub name."""
    if not name.strip():
        raise ArcError("the model's name is empty")
    with suppress(OSError, RuntimeError):  # too long a name, or an unknown ~user
        path = Path(name).expanduser()
        if path.is_dir():
            return path.absolute()
        if path.exists():
            raise ArcError(f"{name} is a file; give the folder that holds config.json and the safetensors")
    if name.startswith(("/", ".", "~")):
        raise ArcError(f"the folder {name} does not exist")
    return None

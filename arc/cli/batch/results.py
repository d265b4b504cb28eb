"""The results file, which is a job's only state.

Each answer holds its origin, and its `id` is a digest of that and its request. So a resumed run can tell what
is done, and notices if either has changed.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any

import filelock
import msgspec
import structlog

from arc.cli.batch.entries import Entry, Outcome
from arc.config.origin import Origin, origin_for
from arc.system.textfile import is_special, replacing
from arc.types.errors import ArcError, RequestError, UsageError

FORMAT = "arc-batch/2"
FIRST_FORMAT = "arc-batch/1"  # its lines name no format, and have the model's name in place of an origin
ID_PREFIX = "batch_req_"
RESULT_START = f'{{"id": "{ID_PREFIX}'.encode()

log = structlog.get_logger()


class _Body(msgspec.Struct):
    model: str = ""


class _Response(msgspec.Struct):
    body: _Body


class _Result(msgspec.Struct):
    """What resuming reads of a line."""

    id: str
    custom_id: str | int | None
    response: _Response | None
    format: str = FIRST_FORMAT
    origin: Origin | None = None


def result_line(entry: Entry, outcome: Outcome, origin: Origin | None) -> str:
    result: dict[str, Any] = {"id": f"{ID_PREFIX}line_{entry.line}", "custom_id": entry.custom_id}
    origin = origin_for(origin, entry.body.get("model")) if origin else None
    if isinstance(outcome, Exception):
        code = "invalid_request" if isinstance(outcome, RequestError) else "server_error"
        result |= {"response": None, "error": {"code": code, "message": str(outcome), "line": entry.line}}
    else:
        response = {"status_code": 200, "request_id": outcome["id"], "body": outcome}
        result |= {"id": _result_id(entry, origin), "response": response, "error": None}
    return json.dumps(result | {"format": FORMAT, "origin": origin})


def _result_id(entry: Entry, origin: Origin | str | None) -> str:
    request = json.dumps([origin, entry.custom_id, entry.url, entry.body], sort_keys=True)
    return ID_PREFIX + hashlib.sha256(request.encode()).hexdigest()[:32]


class ResultFile(ExitStack):
    """Open for appending, and locked against other runs, until it is closed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._is_special = is_special(path)
        self._file = self._open(path)

    def append(self, line: str) -> None:
        self._write(f"{line}\n".encode())
        if not self._is_special and not os.fstat(self._file.fileno()).st_nlink:
            raise ArcError(
                f"{self.path} was deleted or replaced while in use. Run the command again to resume"
            )

    def resume(self, entries: list[Entry], model: str, origin: Callable[[], Origin]) -> set[Entry]:
        """The entries that are done. Errors and a half-written last line are taken out, to be redone."""
        content = b"" if self._is_special else self.path.read_bytes()
        answers = self._answers(content)
        requested = {entry.custom_id: entry for entry in entries if not entry.problem}
        done = set()
        for number, result in answers.values():
            if entry := requested.get(result.custom_id):
                if change := _change(result, entry, model, origin):
                    raise UsageError(
                        f"{self.path}, line {number}: {entry.custom_id!r} was answered for another model or "
                        f"request ({change}); delete such lines, or choose another --output"
                    )
                done.add(entry)
        if unchecked := sum(result.origin is None for _, result in answers.values()):
            log.warning(f"{unchecked} results are Arc 0.1's, so only their model's name could be checked")
        if surplus := len(answers) - len(done):
            log.warning(f"{surplus} results in {self.path} are repeats or answer other requests; they stay")
        if (cleaned := b"".join(line + b"\n" for line in answers)) != content:
            with replacing(self.path) as draft:
                self._file = self._open(draft)  # locked before it takes the name
                self._write(cleaned)
        return done

    def _answers(self, content: bytes) -> dict[bytes, tuple[int, _Result]]:
        """Each line that holds an answer, with its number. Refuses a file that is not one of results."""
        answers = {}
        lines = content.split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                result = msgspec.convert(json.loads(line), _Result)
                if not result.id.startswith(ID_PREFIX):
                    raise ValueError(result.id)
            except (ValueError, RecursionError):  # msgspec's errors are among them
                torn = number == len(lines) and RESULT_START.startswith(line[: len(RESULT_START)])
                if torn or not line.strip():
                    continue
                raise UsageError(
                    f"{self.path}, line {number}: not a result of arc run; choose another --output"
                ) from None
            if result.format not in (FORMAT, FIRST_FORMAT):
                raise UsageError(f"{self.path}, line {number}: this Arc cannot read {result.format!r}")
            if result.response:
                answers[line] = number, result
        return answers

    def _open(self, path: Path) -> FileIO:
        try:
            # Unbuffered, so that a result is in the file as soon as it is reported.
            file = self.enter_context(path.open("ab", buffering=0))
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None
        if not self._is_special and not self._lock(file):
            self.close()
            raise ArcError(f"another arc run is writing {self.path}; let it end, or choose another --output")
        return file

    def _lock(self, file: FileIO) -> bool:
        """Locks the file itself, under all its names. The lock ends with the process, however that ends."""
        try:
            locked = filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError as error:
            log.warning(f"{self.path} cannot be locked, so start no other run on it: {error.strerror}")
            return True
        return locked and os.fstat(file.fileno()).st_nlink > 0  # or its last holder has just replaced it

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise ArcError(
                f"cannot write {self.path}: {error.strerror}. Run the command again to resume"
            ) from None


def _change(result: _Result, entry: Entry, model: str, origin: Callable[[], Origin]) -> str | None:
    """What differs between a stored answer's circumstances and today's, if anything."""
    assert result.response
    name = result.response.body.model
    if result.id != _result_id(entry, result.origin or name):
        return "the request has changed"
    if not result.origin:
        return None if _same_model(name, model) else f"model: {name} then, {model} now"
    changed = [key for key, value in result.origin.items() if origin().get(key) != value]
    return "; ".join(f"{key}: {result.origin[key]} then, {origin().get(key)} now" for key in changed) or None


def _same_model(*names: str) -> bool:
    return len({os.path.realpath(os.path.expanduser(name)) for name in names}) == 1

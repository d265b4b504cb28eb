"""`arc run --requests`: OpenAI's batch format in, and its result format out, one line as each finishes.

The output file is the only state. A result's `id` is a digest of its request and the model, so a resumed run
can tell what is done, and notices if either has changed.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import structlog

from arc.api import LLM
from arc.config.options import EngineOptions
from arc.frontend.generation import Generation
from arc.server.body import load_json
from arc.server.protocol import Responder
from arc.server.registry import find_responder
from arc.system.progress import progress_bar
from arc.system.textfile import numbered_lines, read_text, replace_file
from arc.types.errors import ArcError, RequestError, UsageError

ID_PREFIX = "batch_req_"
RESULT_START = f'{{"id": "{ID_PREFIX}'.encode()

log = structlog.get_logger()


@dataclass(kw_only=True)
class Entry:
    """One line of the request file."""

    line: int
    id: str
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] | None = None  # None if the line is bad
    problem: str | None = None

    def result(self, response: dict[str, Any] | None) -> str:
        error = None if response else {"code": "invalid_request", "message": self.problem, "line": self.line}
        return json.dumps({"id": self.id, "custom_id": self.custom_id, "response": response, "error": error})


def run_batch(options: EngineOptions, requests: Path, output: Path | None) -> None:
    entries = read_entries(requests, options.model_id)
    done = _resume(output, entries) if output and output.is_file() else set()
    pending = [entry for entry in entries if entry.id not in done]
    log.info("requests", total=len(entries), already_done=len(entries) - len(pending))

    with ExitStack() as stack:
        try:
            # Unbuffered, so that a result is in the file as soon as it is reported.
            file = stack.enter_context(output.open("ab", buffering=0)) if output else None
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from None
        llm = stack.enter_context(LLM(options)) if any(entry.body is not None for entry in pending) else None
        advance = stack.enter_context(progress_bar("Requests", len(pending)))

        def report(entry: Entry, response: dict[str, Any] | None) -> None:
            if response is None:
                log.error(f"{requests}, line {entry.line}: {entry.problem}")
            if file is None:
                click.echo(entry.result(response))
            else:
                _append(file, f"{entry.result(response)}\n".encode())
            advance(1)

        if llm is None:
            for entry in pending:
                report(entry, None)
        else:
            _answer(llm, pending, report)

    if failed := [entry.line for entry in pending if entry.problem]:
        raise ArcError(
            f"{len(failed)} of {len(entries)} requests failed, the first on line {failed[0]} of {requests}; "
            "the others have their results"
        )


def _answer(llm: LLM, entries: list[Entry], report: Callable[[Entry, dict[str, Any] | None], None]) -> None:
    """Reports each entry as it finishes: with its response, or with None and its `problem` set."""
    running: dict[Generation, tuple[Entry, Responder]] = {}

    def generations() -> Iterator[Generation]:
        for entry in entries:
            try:
                if entry.body is None:
                    raise RequestError(str(entry.problem))
                responder = find_responder(entry.url)(llm.service, entry.body)
                generation = llm.prepare(responder)
            except RequestError as error:
                entry.problem = str(error)
                report(entry, None)
            else:
                running[generation] = entry, responder
                yield generation

    for generation in llm.run(generations()):
        entry, responder = running.pop(generation)
        if isinstance(generation.error, RequestError):
            entry.problem = str(generation.error)
            report(entry, None)
        elif generation.error:
            raise generation.error
        else:
            body = responder.whole(generation.completions())
            report(entry, {"status_code": 200, "request_id": responder.id, "body": body})


def _append(file: Any, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise ArcError(
            f"cannot write {file.name}: {error.strerror}. Run the command again to resume"
        ) from None


def read_entries(path: Path, model_id: str) -> list[Entry]:
    entries = []
    first_lines: dict[str | int | None, int] = {}
    for number, text in numbered_lines(read_text(path, keep_bad_bytes=True)):
        entry = Entry(line=number, id=f"{ID_PREFIX}line_{number}")
        entries.append(entry)
        try:
            url, body = _parse(text, entry)
            if (first := first_lines.setdefault(entry.custom_id, number)) != number:
                raise RequestError(f"custom_id {entry.custom_id!r} is used on line {first} already")
        except RequestError as error:
            entry.problem = str(error)
            continue
        digest = hashlib.sha256(json.dumps([model_id, entry.custom_id, url, body], sort_keys=True).encode())
        entry.id, entry.url, entry.body = ID_PREFIX + digest.hexdigest()[:32], url, body
    if not entries:
        raise UsageError(f"{path} holds no requests")
    return entries


def _parse(text: str, entry: Entry) -> tuple[str, dict[str, Any]]:
    """A line's url and body. Sets the entry's `custom_id` first, so that an error can carry it."""
    try:
        fields = load_json(text.encode())
    except UnicodeEncodeError:
        raise RequestError("the line is not UTF-8 text; save the file as UTF-8") from None
    except RequestError as error:
        raise RequestError(str(error).replace("the body", "the line")) from None
    if not isinstance(fields, dict):
        raise RequestError("each line must be one JSON object, with custom_id, method, url and body")
    if type(fields.get("custom_id")) not in (str, int):
        raise RequestError("custom_id is missing, or is not a string")
    entry.custom_id = fields["custom_id"]
    if unknown := sorted(fields.keys() - {"custom_id", "method", "url", "body"}):
        raise RequestError(f"{unknown[0]} is not a field of a line; a request's settings go in body")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise RequestError("method must be POST")
    if not isinstance(url := fields.get("url"), str) or not isinstance(body := fields.get("body"), dict):
        raise RequestError("a line needs a url, such as /v1/chat/completions, and a body that is an object")
    if body.get("stream"):
        raise RequestError("stream cannot be true in a file of requests")
    return url, body


def _resume(output: Path, entries: list[Entry]) -> set[str]:
    """The ids that are done. Errors and a half-written last line are taken out of the file, to be redone."""
    current = {entry.custom_id: entry for entry in entries if entry.body is not None}
    content = output.read_bytes()
    lines = content.split(b"\n")
    kept: dict[bytes, str] = {}
    for number, line in enumerate(lines, 1):
        try:
            result = json.loads(line)
            result_id, entry, succeeded = result["id"], current.get(result["custom_id"]), result["response"]
            if not str(result_id).startswith(ID_PREFIX):
                raise ValueError(result_id)
        except (ValueError, KeyError, TypeError):
            torn = number == len(lines) and RESULT_START.startswith(line[: len(RESULT_START)])
            if torn or not line.strip():
                continue
            raise UsageError(
                f"{output}, line {number}: not a result of arc run; choose another --output"
            ) from None
        if succeeded and entry and entry.id != result_id:
            raise UsageError(
                f"{output}, line {number}: {entry.custom_id!r} was answered for another model or request; "
                "delete that line, or choose another --output"
            )
        if succeeded:
            kept[line] = result_id
    if (cleaned := b"".join(line + b"\n" for line in kept)) != content:
        replace_file(output, cleaned)
    return set(kept.values())

"""Reading a file of requests. A bad line becomes an entry that says what is wrong with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arc.server.body import load_json
from arc.server.registry import find_responder
from arc.system.textfile import numbered_lines, read_text
from arc.types.errors import RequestError, UsageError


@dataclass(kw_only=True, eq=False)
class Entry:
    """One line of the file: a `url` and a `body`, or a `problem`."""

    line: int
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any]
    problem: RequestError | None = None


Outcome = dict[str, Any] | Exception  # the body of an entry's response, or why it has none


def read_entries(path: Path) -> list[Entry]:
    entries = []
    first_lines: dict[str | int | None, int] = {}
    for number, text in numbered_lines(read_text(path, keep_bad_bytes=True)):
        entries.append(entry := Entry(line=number, body={}))
        try:
            entry.url, entry.body = _parse(text, entry)
            if (first := first_lines.setdefault(entry.custom_id, number)) != number:
                raise RequestError(f"custom_id {entry.custom_id!r} is used on line {first} already")
        except RequestError as error:
            entry.problem = error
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
    find_responder(url)  # so that a line cannot send the API key to any other route
    return url, body

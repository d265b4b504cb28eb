"""Passes a model's JSON on as it arrives, and repairs the slips that have only one reading.

Those are raw control characters, stray backslashes and unescaped quotes in a string; single quotes, bare
keys and Python's constants; a comma too many or too few; and brackets left open where the value plainly ends.
Valid JSON passes unchanged.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from arc.chat.reader import Emit, Parse, Reader

MAX_DEPTH = 100

_PLAIN = re.compile(r"""[^"'\\\x00-\x1f]*""")
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_CLOSERS = {"{": "}", "[": "]"}


class MalformedJson(Exception):
    """The text is cut short, or is no JSON that could be repaired. The reader stands where that showed."""


def copy_value(reader: Reader, emit: Emit, depth: int = 0) -> Parse[None]:
    """Emits the value that comes next."""
    first = yield from reader.peek()
    if first in _CLOSERS and depth < MAX_DEPTH:
        yield from copy_members(reader, emit, lambda key: copy_value(reader, emit, depth + 1))
    elif first in ('"', "'"):
        yield from _copy_string(reader, emit)
    else:
        word = yield from reader.span(_WORD)
        emit(word := _PYTHON.get(word, word))
        if not _SCALAR.fullmatch(word):
            raise MalformedJson


def copy_members(reader: Reader, emit: Emit, read_value: Callable[[str], Parse[None]]) -> Parse[None]:
    """Emits the object or array whose bracket has arrived. `read_value` gets each key, and does the rest."""
    emit(opener := reader.take(1))
    separator, gap, key = "", (yield from _space(reader)), ""
    # A tag's "<" ends every open bracket, and so does the end of the model's turn.
    while (following := (yield from reader.peek())) not in ("}", "]", "<", ""):
        emit(separator + gap)
        if opener == "{":
            key = yield from _copy_key(reader, emit)
        yield from read_value(key)
        separator, gap = ",", (yield from _space(reader))
        if (yield from reader.accept(",")):
            separator, gap = gap + ",", (yield from _space(reader))
    if not following and reader.cut_short:
        raise MalformedJson
    emit(gap + _CLOSERS[opener])
    yield from reader.accept(_CLOSERS[opener])


def repaired(text: str) -> str | None:
    """The text as valid JSON, if it is one value and nothing more."""
    reader, parts = Reader(), list[str]()
    reader.text, reader.ended = text.strip(), True
    try:
        next(copy_value(reader, parts.append), None)
    except MalformedJson:
        return None
    return None if reader.text else "".join(parts)


def decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:  # half of a surrogate pair, or a number out of range
        raise MalformedJson from error


def _space(reader: Reader) -> Parse[str]:
    """Consumes white space, and returns that of it which JSON allows."""
    return re.sub(r"[^ \t\r\n]", "", (yield from reader.space()))


def _copy_key(reader: Reader, emit: Emit) -> Parse[str]:
    """Emits a key and its colon, and returns the key as JSON."""
    parts: list[str] = []
    try:
        if (yield from reader.peek()) in ('"', "'"):
            yield from _copy_string(reader, parts.append)
        elif word := (yield from reader.span(_WORD)):
            parts.append(f'"{word}"')
    finally:
        emit(key := "".join(parts))
    emit((yield from _space(reader)))
    if not key or not (yield from reader.accept(":")):
        raise MalformedJson
    emit(":" + (yield from _space(reader)))
    return key


def _copy_string(reader: Reader, emit: Emit) -> Parse[None]:
    quote = reader.take(1)
    emit('"')
    while True:
        yield from reader.span(_PLAIN, emit)
        if not reader.text:  # half a string is never plainly meant: it may be half a path
            raise MalformedJson
        if reader.text[0] == "\\":
            yield from _copy_escape(reader, emit)
            continue
        text = reader.take(1)
        if text == quote:
            gap = yield from reader.space()
            if "\n" in gap or (yield from reader.peek()) in (",", ":", "}", "]", "<", ""):
                emit('"')
                reader.unread(gap)
                return
            text += gap
        emit(json.dumps(text)[1:-1])


def _copy_escape(reader: Reader, emit: Emit) -> Parse[None]:
    ahead = yield from reader.peek(6 if (yield from reader.at("\\u")) else 2)
    if found := _ESCAPE.match(ahead):
        emit(reader.take(found.end()))
    elif ahead == "\\'":
        emit(reader.take(2)[1])
    else:
        emit(reader.take(1) * 2)

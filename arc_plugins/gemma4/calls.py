"""Gemma 4's tool calls: `<|tool_call>call:NAME{key:value}<tool_call|>`.

Values are as in JSON, but keys are bare and strings stand raw between two `QUOTE`s. Plain JSON is read too:
the grammar falls back on it for a value whose schema it cannot enforce otherwise.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from arc.plugins import RequestError
from arc.plugins.chat import (
    Items,
    MalformedJson,
    Parse,
    Reader,
    Reply,
    Signature,
    ToolUse,
    copy_value,
    json_rule,
    shapes,
)

CALL, END_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
RESULT = "<|tool_response>"  # with which the model hands over to the tools
MAX_DEPTH = 100
MAX_RULES, MAX_SCHEMA_BYTES = 8000, 4 << 20  # each value's schema repeats the definitions that it refers to

_NAME = re.compile(r"[\w.:-]*")
_KEY = re.compile(r"[^:,{}\[\]<]*")
_BARE_KEY = r"""[^\s:,{}\[\]<"']+"""
_CLOSERS = {"{": "}", "[": "]"}

Emit = Callable[[str], object]


class GemmaCalls:
    opening = CALL

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        """Splits a reply into content and calls. What proves not to be a call stays content."""
        while (yield from reader.until([CALL, RESULT], reply.content.append, trim=True)) == CALL:
            head = yield from reader.span(_NAME)
            if not ((name := head.removeprefix("call:")) and (yield from reader.at("{"))):
                reply.content.append(CALL + head)
                continue
            reply.open_call(name)
            try:
                yield from _copy(reader, reply.add_arguments)
            except MalformedJson:  # the client gets the rest as it is, to complain about
                reply.malformed = True
                yield from reader.until([END_CALL], reply.add_arguments)
            if not use.parallel:
                return
            yield from reader.space()
            yield from reader.accept(END_CALL)
            yield from reader.space()

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        grammar = _Grammar(literal)
        choices = [
            f"{literal(f'call:{name}')} {grammar.value({**schema, 'type': 'object'})} {literal(END_CALL)}"
            for name, schema in use.schemas.items()
        ]
        calls = f"calls: call ({literal(CALL)} call)*" if use.parallel else "calls: call"
        return "\n".join([calls, "call: " + " | ".join(choices), *grammar.rules()])


def _copy(reader: Reader, emit: Emit, depth: int = 0) -> Parse[None]:
    """Emits the value that comes next, as JSON."""
    if (yield from reader.accept(QUOTE)):
        emit('"')
        if not (yield from reader.until([QUOTE], lambda text: emit(_to_json(text)[1:-1]))):
            raise MalformedJson
        emit('"')
    elif (yield from reader.peek()) not in _CLOSERS:
        yield from copy_value(reader, emit)
    elif depth < MAX_DEPTH:
        yield from _copy_members(reader, emit, depth)
    else:
        raise MalformedJson


def _copy_members(reader: Reader, emit: Emit, depth: int) -> Parse[None]:
    emit(opener := reader.take(1))
    separator = ""
    yield from reader.space()
    while not (yield from reader.accept(_CLOSERS[opener])):
        if (yield from reader.at(END_CALL)):  # the tag ends every open bracket
            break
        emit(separator)
        if opener == "{":
            yield from _copy_key(reader, emit)
        yield from _copy(reader, emit, depth + 1)
        separator = ", "
        yield from reader.space()
        yield from reader.accept(",")
        yield from reader.space()
    emit(_CLOSERS[opener])


def _copy_key(reader: Reader, emit: Emit) -> Parse[None]:
    if (yield from reader.at(QUOTE)) or (yield from reader.at('"')):
        yield from _copy(reader, emit)
        yield from reader.space()
    else:
        emit(_to_json((yield from reader.span(_KEY)).strip()))
    if not (yield from reader.accept(":")):
        raise MalformedJson
    emit(": ")
    yield from reader.space()


def _to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Grammar:
    """Lark rules for values. Each distinct schema has one, so a schema that refers to itself ends."""

    def __init__(self, literal: Callable[[str], str]) -> None:
        self._literal, self._bytes = literal, 0
        self._rules: list[str] = []
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, dict[str, Any]]] = []

    def value(self, schema: Mapping[str, Any]) -> str:
        """The name of the rule for a schema's values."""
        if (key := json.dumps(schema)) not in self._names:
            self._bytes += len(key)
            self._names[key] = f"value_{len(self._names)}"
            self._pending.append((self._names[key], dict(schema)))
        if self._bytes > MAX_SCHEMA_BYTES or len(self._rules) > MAX_RULES:
            raise RequestError("the tools' grammar is too large")
        return self._names[key]

    def rules(self) -> list[str]:
        for name, schema in self._pending:  # the list grows meanwhile
            string, objects, arrays, rest = shapes(schema)
            choices = [*map(self._object, objects), *map(self._array, arrays)]
            choices += [self._string(string)] if string else []
            choices += [json_rule(rest)] if rest else []
            if not choices:
                raise RequestError("no value satisfies a part of it")
            self._rules.append(f"{name}: {' | '.join(choices)}")
        return self._rules

    def _define(self, prefix: str, body: str) -> str:
        self._rules.append(f"{(name := f'{prefix}_{len(self._rules)}')}: {body}")
        return name

    def _string(self, strings: str) -> str:
        quote, raw = self._literal(QUOTE), rf'({strings} & ~/(?s:.*)<\|"\|>(?s:.*)/)'
        if quote.startswith("<["):
            return f"{quote} {self._define('STRING', raw)} {quote}"
        return self._define("STRING", f"{quote} {raw} {quote}")  # as text, a string would swallow the quote

    def _array(self, items: Items) -> str:
        if items.most == 0:
            return '"[" "]"'
        item, most = self.value(items.schema), "" if items.most is None else items.most - 1
        more = f'("," {item}){{{max(items.fewest - 1, 0)},{most}}}' if most != 0 else ""
        return f'"[" ({item} {more}){"" if items.fewest else "?"} "]"'

    def _object(self, signature: Signature) -> str:
        """Members come in alphabetical order, as the template writes them, and then any undeclared ones."""
        keys = {
            key: _to_json(f"{key if re.fullmatch(_BARE_KEY, key) else _to_json(key)}:")
            for key in signature.parameters
        }
        first = later = '""'  # the members from here on: if none came before, and if one did
        if signature.others is not None:
            other = self._define("KEY", " & ~".join([f"/{_BARE_KEY}:/", *keys.values()]))
            member = f"{other} {self.value(signature.others)}"
            later = f'("," {member})*'
            first = f"({member} {later})?"
        for key in sorted(keys, key=str.lower, reverse=True):
            member, needed = f"{keys[key]} {self.value(signature.parameters[key])}", key in signature.required
            first = self._define("first", f"{member} {later}" + ("" if needed else f" | {first}"))
            later = self._define("later", f'("," {member}){"" if needed else "?"} {later}')
        return f'"{{" {first} "}}"'

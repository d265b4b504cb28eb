"""Qwen3.5's tool calls, in which only the schema says whether a value is a raw string or JSON.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from arc.plugins import RequestError
from arc.plugins.chat import (
    Parse,
    Reader,
    Reply,
    Signature,
    ToolUse,
    json_rule,
    raw_string,
    repaired,
    signature_rules,
    signatures,
    value_types,
)

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_AFTER_PARAMETER = (PARAMETER, END_FUNCTION, END_CALL)
_UNCLOSED = f"\n{END_FUNCTION}\n{END_CALL}"  # ends a value whose own tag the model left out


# For each type but strings: the characters that a value can start with, and a pattern for how it starts.
# Qwen3.5's template writes past calls' constants as Python does, so its models may too.
_STARTS = {
    "null": ("nN", r"(null|None)[ \t\r]*\n"),
    "boolean": ("tfTF", r"(true|false|True|False)[ \t\r]*\n"),
    "integer": ("-0123456789", r"-?[0-9]+[ \t\r]*\n"),
    "number": ("-0123456789", r"-?[0-9][0-9.eE+-]*[ \t\r]*\n"),
    "array": ("[", r"\["),
    "object": ("{", r"\{"),
}
_INTEGER = re.compile(r"-?[0-9]+")


def _to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Reading(NamedTuple):
    """How a parameter's text is read: as JSON if that gives one of `types`, and otherwise as a string."""

    types: set[str]
    takes_raw: bool  # it may well be a string, so nothing is repaired to make it something else

    @classmethod
    def of(cls, key: str | None, choices: list[Signature]) -> "Reading":
        """For this key, or with None for the keys that no signature names."""
        schemas = [each.parameters.get(key or "", each.others) for each in choices]
        known = [schema for schema in schemas if schema is not None] or [{}]
        types = {name for schema in known for name in value_types(schema)}
        takes_raw = any(map(raw_string, known))
        return cls(types - {"string"} if takes_raw else types, takes_raw)

    def is_string(self, first: str) -> bool:
        """Whether a value that starts with this character can only be a string."""
        may_start = any(first.isspace() or first in _STARTS[name][0] for name in self.types - {"string"})
        return self.takes_raw and not may_start

    def to_json(self, text: str) -> str:
        value = repaired(text)
        if value is None or (self.takes_raw and value[0] in "[{" and value != text.strip()):
            return _to_json(text)
        types = {name for name, (firsts, _) in _STARTS.items() if value[0] in firsts} or {"string"}
        if not _INTEGER.fullmatch(value):
            types.discard("integer")
        # A value of no admitted type stays as it was meant, for the tool to complain about.
        return (
            value if types & self.types or not (self.takes_raw or "string" in self.types) else _to_json(text)
        )


class XmlCalls:
    opening = CALL

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        """Splits a reply into content and calls. What proves not to be a call stays content."""
        while (yield from reader.until([CALL], reply.content.append, trim=True)):
            reader.consumed = consumed = list(CALL)
            while (name := (yield from _parse_name(reader))) is not None:
                reader.consumed = None
                reply.open_call(name)
                yield from _parse_arguments(reader, reply, use.schemas.get(name, {}))
                if not use.parallel:
                    return
                yield from reader.space()
                yield from reader.accept(END_CALL)
                yield from reader.space()
                reader.consumed = consumed = []
            reader.consumed = None
            reply.content.append("".join(consumed))

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        """The calls' Lark rules. Parameters come in their schema's order, each held to its part of it."""
        rules = signature_rules(use.schemas, partial(_call_rules, literal))
        end, separator = literal(f"{END_FUNCTION}\n{END_CALL}"), literal(f"\n{CALL}")
        calls = f"calls: call ({separator} call)*" if use.parallel else "calls: call"
        return "\n".join([calls, f"call: signature {end}", *rules])


def _call_rules(
    literal: Callable[[str], str], call: str, tool: str, signature: Signature, choices: list[Signature]
) -> Iterator[str]:
    steps, tags = [], [_to_json(f"{PARAMETER}{key}>\n") for key in signature.parameters]
    for at, (key, schema) in enumerate(signature.parameters.items()):
        yield from _parameter_rules(name := f"{call}_{at}", tags[at], schema, Reading.of(key, choices))
        steps.append(name if key in signature.required else f"{name}?")
    if signature.others is not None:
        name = f"{call}_other"
        yield rf"{name.upper()}_TAG: /{PARAMETER}[^<>\s]+>\n/" + "".join(f" & ~{tag}" for tag in tags)
        yield from _parameter_rules(name, f"{name.upper()}_TAG", signature.others, Reading.of(None, choices))
        steps.append(f"{name}*")
    head = literal(f"\n{FUNCTION}{tool}>\n")
    yield f"{call}: {head} {' '.join(steps)}"


def _parameter_rules(name: str, tag: str, schema: dict[str, Any], reading: Reading) -> Iterator[str]:
    end, types, values = _to_json(f"\n{END_PARAMETER}\n"), value_types(schema), []
    if string := raw_string(schema):
        # The terminal takes all the text of the end, which the string could otherwise swallow.
        rule = rf"(({string} & ~/(?s:.*)<\/(parameter|tool_call)>(?s:.*)/) {end})"
        if schema.keys() <= {"$defs", "x-guidance"}:  # whatever it is read as is valid
            types = set()
        elif reading.types:
            starts = "|".join(_STARTS[each][1] for each in sorted(reading.types))
            rule += rf" & ~/\s*({starts})(?s:.*)/"
        yield f"{name.upper()}: {rule}"
        values.append(name.upper())
        types, schema = types - {"string"}, schema | {"type": sorted(types - {"string"})}
    if types or not values:
        values.append(f"{json_rule(schema)} {end}")
    yield f"{name}: {tag} ({' | '.join(values)})"


def _parse_name(reader: Reader) -> Parse[str | None]:
    """Reads the head of a function. None if no call comes next."""
    parts: list[str] = []
    yield from reader.space()
    if (yield from reader.accept(FUNCTION)) and (yield from reader.until([">", "\n"], parts.append)) == ">":
        return "".join(parts).strip() or None
    return None


def _parse_arguments(reader: Reader, reply: Reply, schema: Any) -> Parse[None]:
    """Turns a function's body into JSON. A call cut short stays unfinished."""
    choices: list[Signature] = []
    with suppress(RequestError):  # a tool that is not strict may have any schema
        choices = list(signatures(dict(schema)))
    reply.add_arguments("{")
    separator, complete = "", True
    while (marker := (yield from reader.until(_AFTER_PARAMETER, lambda text: None))) == PARAMETER:
        reply.add_arguments(separator)
        separator, complete = ", ", (yield from _parse_parameter(reader, reply, choices))
    complete = complete and bool(marker or not reader.cut_short)
    reply.add_arguments("}" if complete else "")
    reply.malformed |= not complete


def _parse_parameter(reader: Reader, reply: Reply, choices: list[Signature]) -> Parse[bool]:
    """Writes a key and its value, passing a string on as it comes. Returns whether the value ended."""
    parts: list[str] = []
    yield from reader.until([">"], parts.append)
    key, parts = "".join(parts).strip(), []
    reply.add_arguments(f"{_to_json(key)}: ")
    try:
        reading = Reading.of(key, choices)
    except RequestError:
        reading = Reading.of(key, [])
    yield from reader.accept("\n")
    if reading.is_string((yield from reader.peek())):
        reply.add_arguments('"')
        ended = yield from _copy_value(reader, lambda text: reply.add_arguments(_to_json(text)[1:-1]))
        reply.add_arguments('"' if ended else "")
    else:
        ended = yield from _copy_value(reader, parts.append)
        reply.add_arguments(reading.to_json("".join(parts)) if ended else "")
    return ended


def _copy_value(reader: Reader, emit: Callable[[str], object]) -> Parse[bool]:
    """Emits a value's text, and returns whether it ended. A closing tag that more text follows is text."""
    while marker := (yield from reader.until([f"\n{END_PARAMETER}", END_PARAMETER, _UNCLOSED], emit)):
        if marker == _UNCLOSED:
            reader.unread(marker)
            return True
        space = yield from reader.space()
        for tag in _AFTER_PARAMETER:
            if (yield from reader.at(tag)):
                return True
        if reader.ended and any(tag.startswith(reader.text) for tag in _AFTER_PARAMETER):
            return True
        emit(marker + space)
    return False

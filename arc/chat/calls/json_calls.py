"""Tool calls written as JSON objects, bare or between tags."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from arc.chat.calls.json_text import MalformedJson, copy_members, copy_value, decode, repaired
from arc.chat.format import ToolUse
from arc.chat.grammar import json_rule
from arc.chat.reader import Parse, Reader, Reply

# What models put around the calls between two tags: a list, a code fence, or a bracket too many.
_BEFORE_CALLS = re.compile(r"[\s\[`]*")
_AFTER_CALL = re.compile(r"[\s\]},;`]*")
_ARGUMENTS_KEYS = ('"arguments"', '"parameters"', '"args"')


@dataclass(frozen=True)
class JsonCalls:
    """`opening{"name": ..., "arguments": {...}}closing`. What proves not to be a call stays content."""

    opening: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    several: bool = True  # whether one turn can hold more than one call
    listed: bool = False  # one opening is followed by a JSON list of all the turn's calls

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        if self.opening:
            while (yield from reader.until([self.opening], reply.content.append, trim=True)):
                if not (yield from self._parse_calls(reader, reply, use)):
                    return
        elif (yield from self._parse_calls(reader, reply, use)):
            yield from reader.rest(reply.content.append)

    def _parse_calls(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[bool]:
        """Parses the calls that come next, through their closing tag. Returns whether the reply may go on."""

        def is_tool(name: object) -> bool:
            # Between tags even an unknown name is meant as a call, and the client can say what is wrong.
            return isinstance(name, str) and (bool(self.opening) or name in use.schemas)

        reader.consumed = consumed = list(self.opening)
        yield from reader.span(_BEFORE_CALLS) if self.opening else reader.space()
        if consumed[-1:] == ["`"] and (yield from reader.accept("json")):
            yield from reader.span(_BEFORE_CALLS)
        while (yield from _Call(reader, reply, is_tool, self.closing).parse()):
            if not (use.parallel and self.several):
                return False
            yield from reader.span(_AFTER_CALL)
            if not (yield from reader.at("{")):
                yield from reader.accept(self.closing)
                yield from reader.space()
                return True
            reader.consumed = consumed = []
        reader.consumed = None
        reply.content.append("".join(consumed))
        return True

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        gap = "\n" if self.opening and not self.listed else ""
        choices, rules = [], []
        for number, (name, schema) in enumerate(use.schemas.items()):
            head = f'{gap}{{"name": {json.dumps(name)}, "{self.arguments_key}": '
            choices.append(f"{literal(head)} arguments_{number} {literal('}' + gap + self.closing)}")
            rules.append(f"arguments_{number}: {json_rule({'type': 'object', **schema})}")
        separator = literal(", " if self.listed else gap + self.opening if self.opening else "; ")
        calls = f"call ({separator} call)*" if use.parallel and self.several else "call"
        if self.listed:
            calls = f'" "? "[" {calls} "]"'
        return "\n".join([f"calls: {calls}", "call: " + " | ".join(choices), *rules])

    def write(self, calls: list[dict[str, Any]]) -> str:
        """A message's `tool_calls` as the model would write them."""
        texts = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
        if self.listed:
            return f"{self.opening}[{', '.join(texts)}]"
        return "\n".join(f"{self.opening}\n{text}\n{self.closing}" for text in texts)


class _Call:
    """Parses one call. If its name comes first, its arguments are passed on as they come."""

    def __init__(self, reader: Reader, reply: Reply, is_tool: Callable[[object], bool], closing: str) -> None:
        self._reader, self._reply = reader, reply
        self._is_tool = is_tool
        self._closing = closing
        self._name = ""
        self._arguments = "{}"
        self._wrapped = self._opened = self._complete = False

    def parse(self) -> Parse[bool]:
        """Returns whether it was a call."""
        if not (yield from self._reader.at("{")):
            return False
        try:
            yield from copy_members(self._reader, _ignore, self._read_field)
            if not self._opened and self._name:
                self._write_whole()
        except MalformedJson:
            if self._opened and not self._complete:  # the client gets the rest as it is, to complain about
                self._reply.malformed = True
                markers = [self._closing] if self._closing else []
                yield from self._reader.until(markers, self._reply.add_arguments, trim=True)
        return self._opened

    def _read_field(self, key: str) -> Parse[None]:
        is_object = yield from self._reader.at("{")
        if key == '"function"' and is_object and not self._wrapped:  # as in the request's list of tools
            self._wrapped = True
            yield from copy_members(self._reader, _ignore, self._read_field)
        elif key in _ARGUMENTS_KEYS and is_object and self._name and not self._opened:
            self._open()
            yield from copy_value(self._reader, self._reply.add_arguments)
            self._complete = True
        else:
            parts: list[str] = []
            yield from copy_value(self._reader, parts.append)
            value = "".join(parts)
            if key in _ARGUMENTS_KEYS:
                self._arguments = value
            elif key in ('"name"', '"function"') and self._is_tool(name := decode(value)):
                self._name = name

    def _write_whole(self) -> None:
        arguments = decode(self._arguments) or "{}"
        # A string holds arguments that were encoded twice.
        text = repaired(arguments) if isinstance(arguments, str) else self._arguments
        self._open()
        self._reply.add_arguments(text or arguments)
        self._reply.malformed |= text is None

    def _open(self) -> None:
        self._opened, self._reader.consumed = True, None
        self._reply.open_call(self._name)


def _ignore(text: str) -> None:
    pass

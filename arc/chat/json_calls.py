"""Tool calls written as JSON objects, bare or between tags."""

import json
import re
from collections.abc import Callable, Container
from dataclasses import dataclass

from arc.chat.format import ToolUse
from arc.chat.grammar import json_rule
from arc.chat.reader import Emit, Parse, Reader, Reply

# A call's usual beginning, after which its arguments can be passed on as they come.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(frozen=True)
class JsonCalls:
    """`opening{"name": ..., "arguments": {...}}closing`. What proves not to be a call stays content."""

    opening: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    several: bool = True  # whether one turn can hold more than one call

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        if self.opening:
            yield from self._parse_tagged(reader, reply, use)
            return
        consumed = yield from reader.space()
        while (yield from self._parse_call(reader, reply, use, consumed)):
            if not (use.parallel and self.several):
                return
            yield from reader.space()
            yield from reader.accept(";")
            consumed = yield from reader.space()
        yield from reader.rest(reply.content.append)

    def _parse_tagged(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        while (yield from reader.until([self.opening], reply.content.append, trim=True)):
            consumed = self.opening + (yield from reader.space())
            if (yield from self._parse_call(reader, reply, use, consumed)):
                yield from reader.space()
                yield from reader.accept(self.closing)
                if not (use.parallel and self.several):
                    return
                yield from reader.space()

    def _parse_call(self, reader: Reader, reply: Reply, use: ToolUse, consumed: str) -> Parse[bool]:
        """Parses one call. If there is none, what was `consumed` on the way here becomes content."""

        def is_tool(name: object) -> bool:
            # Between tags even an unknown name is meant as a call, and the client can say what is wrong.
            return isinstance(name, str) and (bool(self.opening) or name in use.schemas)

        scanner, parts = _Scanner(reader), list[str]()
        if (yield from reader.at("{")):
            yield from scanner.read(parts.append, until_depth=(0, 2))
        head = _HEAD.fullmatch("".join(parts))
        if head and is_tool(head[1]):
            reply.open_call(head[1])
            reply.add_arguments("{")
            yield from scanner.read(reply.add_arguments, until_depth=(1,))
            yield from scanner.read(parts.append, until_depth=(0,))
            return True
        if scanner.depth:
            yield from scanner.read(parts.append, until_depth=(0,))
        try:
            call = json.loads("".join(parts))
        except (ValueError, RecursionError):
            call = {}
        if not is_tool(call.get("name")):
            reply.content += [consumed, *parts]
            return False
        arguments = call.get("arguments", call.get("parameters")) or {}
        reply.open_call(call["name"])
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        reply.add_arguments(text)
        return True

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        gap = "\n" if self.opening else ""
        choices, rules = [], []
        for number, (name, schema) in enumerate(use.schemas.items()):
            head = f'{gap}{{"name": {json.dumps(name)}, "{self.arguments_key}": '
            choices.append(f"{literal(head)} arguments_{number} {literal('}' + gap + self.closing)}")
            rules.append(f"arguments_{number}: {json_rule({'type': 'object', **schema})}")
        separator = literal(gap + self.opening if self.opening else "; ")
        calls = f"calls: call ({separator} call)*" if use.parallel and self.several else "calls: call"
        return "\n".join([calls, "call: " + " | ".join(choices), *rules])


class _Scanner:
    """Follows the nesting of JSON text, in whose strings brackets and tags mean nothing."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._quoted = self._escaped = False
        self.depth = 0

    def read(self, emit: Emit, until_depth: Container[int]) -> Parse[None]:
        """Emits text until a bracket leads to one of these depths, a tag begins or the text ends."""
        while True:
            length = self._scan(self._reader.text, until_depth)
            emit(self._reader.take(len(self._reader.text) if length is None else length))
            if length is not None or self._reader.ended:
                return
            yield

    def _scan(self, text: str, until_depth: Container[int]) -> int | None:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            elif character == "<":
                return at
            elif character in "{[]}":
                self.depth += 1 if character in "{[" else -1
                if self.depth in until_depth:
                    return at + 1
        return None

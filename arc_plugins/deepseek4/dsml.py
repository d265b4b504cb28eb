"""DSML, the markup of V4's tool calls. A string parameter stands raw; any other is JSON."""

# ruff: noqa: RUF001

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
)

DSML = "｜DSML｜"
CALLS, END_CALLS = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
INVOKE, END_INVOKE = f'<{DSML}invoke name="', f"</{DSML}invoke>"
PARAMETER, END_PARAMETER = f'<{DSML}parameter name="', f"</{DSML}parameter>"
_KINDS = {True: ' string="true">', False: ' string="false">'}
_OPENERS = (CALLS, f"<{DSML}toolcalls>", f"<{DSML}function_calls>")  # the right one; a known slip; V3.2's
_CLOSERS = tuple(opener.replace("<", "</") for opener in _OPENERS)
_AFTER_PARAMETER = (PARAMETER, END_INVOKE, INVOKE, *_CLOSERS)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_calls(calls: list[dict[str, Any]]) -> str:
    invocations = []
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        parameters = "\n".join(
            f'{PARAMETER}{key}"{_write_value(value)}{END_PARAMETER}' for key, value in arguments.items()
        )
        invocations.append(f'{INVOKE}{name}">\n{parameters}\n{END_INVOKE}')
    return "\n".join([f"\n\n{CALLS}", *invocations, END_CALLS]) if calls else ""


def _write_value(value: Any) -> str:
    return _KINDS[True] + value if isinstance(value, str) else _KINDS[False] + to_json(value)


class DsmlCalls:
    opening = f"\n\n{CALLS}"

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        """Splits a reply into content and calls. What proves not to be a call stays content."""
        while marker := (yield from reader.until([*_OPENERS, INVOKE], reply.content.append, trim=True)):
            if marker == INVOKE:
                reader.unread(INVOKE)
            reader.consumed = consumed = list("" if marker == INVOKE else marker)
            yield from reader.space()
            while (name := (yield from _parse_name(reader, use, announced=marker != INVOKE))) is not None:
                reader.consumed = None
                reply.open_call(name)
                yield from _parse_arguments(reader, reply, use.schemas.get(name, {}))
                if not use.parallel:
                    return
                yield from reader.space()
                for closer in _CLOSERS:
                    yield from reader.accept(closer)
                yield from reader.space()
                reader.consumed = consumed = []
            reader.consumed = None
            reply.content.append("".join(consumed))

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        """The calls' Lark rules. Parameters come in their schema's order, each held to its part of it."""
        rules = signature_rules(use.schemas, lambda name, tool, own, _: _call_rules(name, tool, own, literal))
        calls = rf'calls: "\n" (signature "\n"){"+" if use.parallel else ""} {literal(END_CALLS)}'
        return "\n".join([calls, *rules])


def _call_rules(call: str, tool: str, signature: Signature, literal: Callable[[str], str]) -> Iterator[str]:
    steps, keys = [], [to_json(f'{key}"') for key in signature.parameters]
    for at, (key, schema) in enumerate(signature.parameters.items()):
        yield from _parameter_rules(name := f"{call}_{at}", keys[at], schema, literal)
        steps.append(name if key in signature.required else f"{name}?")
    if signature.others is not None:
        name = f"{call}_other"
        yield rf'{name.upper()}_KEY: /[^"<>\n]+"/' + "".join(f" & ~{key}" for key in keys)
        yield from _parameter_rules(name, f"{name.upper()}_KEY", signature.others, literal)
        steps.append(f"{name}*")
    head = literal(f'{INVOKE}{tool}">\n')
    yield rf'{call}: {head} {" ".join(steps)} "\n"? {literal(END_INVOKE)}'


def _parameter_rules(
    name: str, key: str, schema: dict[str, Any], literal: Callable[[str], str]
) -> Iterator[str]:
    end, values = literal(f"</{DSML}"), []
    if string := raw_string(schema):
        # The terminal takes all the text of the end, which the string could otherwise swallow.
        text, token, number = end.partition("<[")
        unclosed = rf"~/(?s:.*)<\/{DSML}(?s:.*)/"
        yield f"{name.upper()}: {literal(_KINDS[True])} ({string} & {unclosed}) {text}"
        values.append(f"{name.upper()} {token}{number}")
    if schema.get("type") != "string" or schema.keys() - {"type", "$defs", "x-guidance"}:
        values.append(f"{literal(_KINDS[False])} {json_rule(schema)} {end}")
    yield rf'{name}: {literal(PARAMETER)} {key} ({" | ".join(values)}) "parameter>\n"'


def _parse_name(reader: Reader, use: ToolUse, announced: bool) -> Parse[str | None]:
    """Reads the head of an invoke. None if no call comes next."""
    parts: list[str] = []
    if (
        not (yield from reader.accept(INVOKE))
        or (yield from reader.until(['">', "\n"], parts.append)) != '">'
    ):
        return None
    name = "".join(parts)
    if announced:
        return name
    # Without its opener it may be a mention in prose, and no grammar has held it to a strict schema.
    yield from reader.space()
    has_body = (yield from reader.peek()) in ("<", "{")
    return name if has_body and name in (use.lax if use.strict else use.schemas) else None


def _parse_arguments(reader: Reader, reply: Reply, schema: Mapping[str, Any]) -> Parse[None]:
    """Turns an invoke's body into JSON. A call cut short stays unfinished."""
    body: list[str] = []
    marker = yield from reader.until(_AFTER_PARAMETER, body.append)
    if marker == PARAMETER:
        separator, complete = "{", True
        while marker == PARAMETER:
            reply.add_arguments(separator)
            separator, complete = ", ", (yield from _parse_parameter(reader, reply, schema))
            marker = yield from reader.until(_AFTER_PARAMETER, lambda text: None)
        complete = complete and bool(marker or not reader.cut_short)
        reply.add_arguments("}" if complete else "")
    else:  # JSON in the place of parameters, or nothing
        text = "".join(body).strip()
        arguments = repaired(text or "{}") if marker or not reader.cut_short else None
        reply.add_arguments(arguments or text)
        complete = arguments is not None
    reply.malformed |= not complete
    if marker and marker != END_INVOKE:
        reader.unread(marker)


def _parse_parameter(reader: Reader, reply: Reply, schema: Mapping[str, Any]) -> Parse[bool]:
    """Writes a key and its value, passing a string on as it comes. Returns whether the value ended."""
    key, attributes, value = list[str](), list[str](), list[str]()
    yield from reader.until(['"'], key.append)
    yield from reader.until([">"], attributes.append)
    name, kind = "".join(key), "".join(attributes)
    reply.add_arguments(f"{to_json(name)}: ")
    if "true" in kind or ("false" not in kind and _declares_string(schema, name)):
        reply.add_arguments('"')
        end = yield from reader.until(
            [END_PARAMETER, END_INVOKE], lambda text: reply.add_arguments(to_json(text)[1:-1])
        )
        reply.add_arguments('"' if end else "")
    else:
        end = yield from reader.until([END_PARAMETER, END_INVOKE], value.append)
        # What is no JSON becomes a string, for the tool to complain about.
        reply.add_arguments(repaired(text := "".join(value)) or to_json(text))
    if end == END_INVOKE:
        reader.unread(end)
    return end is not None


def _declares_string(schema: Mapping[str, Any], name: str) -> bool:
    properties = schema.get("properties")
    declared = properties.get(name) if isinstance(properties, dict) else None
    return isinstance(declared, dict) and declared.get("type") == "string"

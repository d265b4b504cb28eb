"""DSML, the markup of V4's tool calls. A string parameter stands raw; any other is JSON."""

# ruff: noqa: RUF001

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from arc.plugins.chat import Parse, Reader, Reply, ToolUse, json_rule

DSML = "｜DSML｜"
CALLS, END_CALLS = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
INVOKE, END_INVOKE = f'<{DSML}invoke name="', f"</{DSML}invoke>"
PARAMETER, END_PARAMETER = f'<{DSML}parameter name="', f"</{DSML}parameter>"
_KINDS = {True: '" string="true">', False: '" string="false">'}
_RESTRICTIONS = {"pattern", "format", "minLength", "maxLength", "$ref", "anyOf", "oneOf", "allOf"}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_calls(calls: list[dict[str, Any]]) -> str:
    invocations = []
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        parameters = "\n".join(
            f"{PARAMETER}{key}{_write_value(value)}{END_PARAMETER}" for key, value in arguments.items()
        )
        invocations.append(f'{INVOKE}{name}">\n{parameters}\n{END_INVOKE}')
    return "\n".join([f"\n\n{CALLS}", *invocations, END_CALLS]) if calls else ""


def _write_value(value: Any) -> str:
    return _KINDS[True] + value if isinstance(value, str) else _KINDS[False] + to_json(value)


class DsmlCalls:
    opening = f"\n\n{CALLS}"

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        """Splits a reply into content and calls. What proves not to be a call stays content."""
        while (yield from reader.until([CALLS], reply.content.append, trim=True)):
            consumed = CALLS + (yield from reader.space())
            while (yield from reader.accept(INVOKE)):
                name: list[str] = []
                if (closing := (yield from reader.until(['">', "\n"], name.append))) != '">':
                    consumed += INVOKE + "".join(name) + (closing or "")
                    break
                reply.open_call("".join(name))
                yield from _parse_arguments(reader, reply)
                if not use.parallel:
                    return
                consumed = ""
                yield from reader.space()
            if consumed:
                reply.content.append(consumed)
            elif (yield from reader.accept(END_CALLS)):
                yield from reader.space()

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        """The calls' Lark rules. Parameters come in their schema's order, each held to its part of it."""
        if "<[" in literal(DSML):  # free text ends by itself at a tag that is a token
            rules = [f"raw: RAW {literal(DSML)}", r"RAW: /(?s:.*)<\//"]
        else:
            rules = [f"raw[lazy]: TEXT {literal('</' + DSML)}"]
        invocations = []
        for number, (tool, schema) in enumerate(use.schemas.items()):
            definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            names = []
            for at, (key, part) in enumerate(schema.get("properties", {}).items()):
                name = f"parameter_{number}_{at}"
                value = _value_rule(definitions | (part if isinstance(part, dict) else {}), literal)
                rules.append(rf'{name}: {literal(PARAMETER + key)} {value} "parameter>\n"')
                names.append(name if key in schema.get("required", ()) else f"{name}?")
            head = literal(f'{INVOKE}{tool}">\n')
            invocations.append(rf'{head} {" ".join(names)} "\n"? {literal(END_INVOKE)}')
        calls = rf'calls: "\n" (call "\n"){"+" if use.parallel else ""} {literal(END_CALLS)}'
        return "\n".join([calls, "call: " + " | ".join(invocations), *rules])


def _value_rule(schema: Mapping[str, Any], literal: Callable[[str], str]) -> str:
    """The rule for the text from a parameter's name to the DSML token of its closing tag."""
    end = literal("</" + DSML)
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and isinstance(choices, list):
        return f"({' | '.join(literal(_write_value(choice)) for choice in choices)}) {end}"
    if schema.get("type") == "string" and not _RESTRICTIONS & schema.keys():
        return f"{literal(_KINDS[True])} raw"
    # A restricted string is written as JSON too, which is the only way to hold it to its schema.
    return f"{literal(_KINDS[False])} {json_rule(schema)} {end}"


def _parse_arguments(reader: Reader, reply: Reply) -> Parse[None]:
    """Turns parameters into JSON, passing strings on as they come. A call cut short stays unfinished."""

    def add_escaped(text: str) -> None:
        reply.add_arguments(to_json(text)[1:-1])

    reply.add_arguments("{")
    separator = ""
    while (marker := (yield from reader.until([PARAMETER, END_INVOKE], lambda text: None))) == PARAMETER:
        key: list[str] = []
        kind = yield from reader.until([*_KINDS.values(), '">'], key.append)
        reply.add_arguments(f"{separator}{to_json(''.join(key))}: ")
        separator = ", "
        if kind == _KINDS[True]:
            reply.add_arguments('"')
            if (yield from reader.until([END_PARAMETER], add_escaped)):
                reply.add_arguments('"')
        else:
            value: list[str] = []
            yield from reader.until([END_PARAMETER], value.append)
            reply.add_arguments(_as_json("".join(value)))
    if marker:
        reply.add_arguments("}")


def _as_json(text: str) -> str:
    """The value as JSON. One that is not valid becomes a string, for the tool to complain about."""
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return to_json(text)
    return text.strip()

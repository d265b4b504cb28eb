"""Mistral's chat formats: after [TOOL_CALLS] comes a JSON list, or in later models a name and [ARGS]."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from arc.plugins.chat import (
    ChatFormat,
    Conversation,
    JsonCalls,
    MalformedJson,
    Parse,
    Reader,
    Reply,
    Template,
    ToolUse,
    copy_value,
    generic_format,
    json_rule,
    with_reasoning,
)

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
LISTED_CALLS = JsonCalls(CALLS, listed=True)
_NAME = re.compile(r"[\w.:-]*")
_ID = "[A-Za-z0-9]{9}"


def chat_format(template: Template) -> ChatFormat:
    if not template.mentions(CALLS):
        return generic_format(template)

    def render(conversation: Conversation) -> str:
        return template.render(replace(conversation, messages=[*map(_with_short_ids, conversation.messages)]))

    named = template.mentions(ARGS)
    base = ChatFormat(
        summary=f"the checkpoint's template; tool calls follow {CALLS}",
        render=render,
        tools=NamedCalls() if named else LISTED_CALLS,
        control_tokens=(CALLS, CALL_ID, ARGS) if named else (CALLS,),
    )
    return with_reasoning(base, template)


class NamedCalls:
    """`[TOOL_CALLS]name[ARGS]{...}`. An id that the model gives before [ARGS] is dropped."""

    opening = CALLS

    def parse(self, reader: Reader, reply: Reply, use: ToolUse) -> Parse[None]:
        while (yield from reader.until([CALLS], reply.content.append, trim=True)):
            name, call_id = (yield from reader.span(_NAME)), ""
            if (yield from reader.accept(CALL_ID)):
                call_id = CALL_ID + (yield from reader.span(_NAME))
            if not (name and (yield from reader.accept(ARGS))):
                reply.content.append(CALLS + name + call_id)
                continue
            reply.open_call(name)
            try:
                yield from reader.space()
                yield from copy_value(reader, reply.add_arguments)
            except MalformedJson:  # the client gets the rest as it is, to complain about
                reply.malformed = True
                yield from reader.rest(reply.add_arguments)
            if not use.parallel:
                return
            yield from reader.space()

    def grammar(self, use: ToolUse, literal: Callable[[str], str]) -> str:
        choices, rules = [], []
        for number, (name, schema) in enumerate(use.schemas.items()):
            choices.append(
                f"{literal(name)} ({literal(CALL_ID)} /{_ID}/)? {literal(ARGS)} arguments_{number}"
            )
            rules.append(f"arguments_{number}: {json_rule({'type': 'object', **schema})}")
        calls = f"calls: call ({literal(CALLS)} call)*" if use.parallel else "calls: call"
        return "\n".join([calls, "call: " + " | ".join(choices), *rules])


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Gives calls and their results the ids of nine letters and digits that the templates insist on."""

    def short(call_id: str) -> str:
        return (
            call_id if re.fullmatch(_ID, call_id) else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
        )

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id") or "")}
    calls = [{**call, "id": short(call.get("id") or "")} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message

"""Qwen3.5's chat format: reasoning that the prompt opens, and calls in XML."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from arc.plugins import RequestError
from arc.plugins.chat import (
    ChatFormat,
    Conversation,
    Template,
    developer_as_system,
    generic_format,
    with_reasoning,
)
from arc_plugins.qwen3_5.calls import CALL, END_CALL, FUNCTION, XmlCalls

REASONING_TAGS = ("<think>", "</think>")
# Qwen3.8's template knows only low, medium and xhigh.
NEAREST_EFFORTS = {"minimal": "low", "high": "xhigh", "max": "xhigh"}


def chat_format(template: Template) -> ChatFormat:
    if not template.mentions(FUNCTION):  # a fine-tune's own template, or none
        return with_reasoning(generic_format(template), template, REASONING_TAGS)
    user = {"role": "user", "content": "Hi"}
    takes_late_system = _accepts(template, [user, {"role": "system", "content": "Be brief"}, user], {})
    efforts = {
        effort: nearest
        for effort, nearest in NEAREST_EFFORTS.items()
        if not _accepts(template, [user], {"reasoning_effort": effort})
    }

    def render(conversation: Conversation) -> str:
        messages, options = conversation.messages, conversation.options
        if isinstance(effort := options.get("reasoning_effort"), str) and effort in efforts:
            options = options | {"reasoning_effort": efforts[effort]}
        if not takes_late_system:
            messages = _with_one_system_message(messages)
        return template.render(replace(conversation, messages=messages, options=options))

    base = ChatFormat(
        summary=f"the checkpoint's template; tool calls are XML between {CALL} tags",
        render=render,
        tools=XmlCalls(),
        control_tokens=(CALL, END_CALL, "<tool_response>", "</tool_response>"),
    )
    return with_reasoning(base, template, REASONING_TAGS)


def _accepts(template: Template, messages: list[dict[str, Any]], options: dict[str, Any]) -> bool:
    try:
        template.render(Conversation(messages=messages, options=options))
    except RequestError:
        return False
    return True


def _with_one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the leading system messages. A later one becomes the user's, which keeps the prefix cached."""
    messages = developer_as_system(messages)
    leading = [each["content"] for each in takewhile(lambda each: each["role"] == "system", messages)]
    rest = [
        each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(leading) :]
    ]
    return [{"role": "system", "content": "\n\n".join(leading)}, *rest] if leading else rest

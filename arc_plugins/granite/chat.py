"""Granite 3 writes its calls as a JSON list after one tag. Later templates need nothing special."""

from arc.plugins.chat import (
    ChatFormat,
    JsonCalls,
    Template,
    generic_format,
    render_with_calls,
    with_reasoning,
)

CALLS = JsonCalls("<|tool_call|>", listed=True)


def chat_format(template: Template) -> ChatFormat:
    if not template.mentions(CALLS.opening):
        return generic_format(template)
    base = ChatFormat(
        summary=f"the checkpoint's template; tool calls are a JSON list after {CALLS.opening}",
        render=render_with_calls(template, CALLS),
        tools=CALLS,
        control_tokens=(CALLS.opening,),
    )
    return with_reasoning(base, template)

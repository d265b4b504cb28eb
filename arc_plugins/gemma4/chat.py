"""Gemma 4's chat format: a channel for thoughts, and calls in a syntax of its own."""

from arc.plugins.chat import ChatFormat, Template, generic_format, with_reasoning
from arc_plugins.gemma4.calls import CALL, END_CALL, QUOTE, RESULT, GemmaCalls

CHANNEL, END_CHANNEL = "<|channel>", "<channel|>"


def chat_format(template: Template) -> ChatFormat:
    if not template.mentions(CALL):
        return generic_format(template)
    base = ChatFormat(
        summary=f"the checkpoint's template; tool calls are between {CALL} tags",
        render=template.render,
        tools=GemmaCalls(),
        control_tokens=(CHANNEL, CALL, END_CALL, QUOTE, RESULT),
    )
    return with_reasoning(base, template, (f"{CHANNEL}thought", END_CHANNEL))

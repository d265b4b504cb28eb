"""Qwen3's chat format: reasoning between <think> tags, and JSON calls between <tool_call> tags."""

from dataclasses import replace

from arc.plugins.chat import ChatFormat, Template, generic_format

REASONING_TAGS = ("<think>", "</think>")


def chat_format(template: Template) -> ChatFormat:
    base = generic_format(template)
    # Qwen3 thinks or does not: it has no levels.
    levels = ("minimal", "low", "medium", "high", "xhigh", "max")
    efforts = {level: {"enable_thinking": True} for level in levels}
    switchable = template.mentions("enable_thinking")
    return replace(
        base,
        summary=f"{base.summary}; reasoning between <think> tags",
        reasoning_tags=REASONING_TAGS,
        efforts={"none": {"enable_thinking": False}, **efforts} if switchable else {},
        control_tokens=(*base.control_tokens, *REASONING_TAGS),
    )

"""Qwen3's chat format: reasoning between <think> tags, and JSON calls between <tool_call> tags."""

from arc.plugins.chat import ChatFormat, Template, generic_format, with_reasoning

REASONING_TAGS = ("<think>", "</think>")


def chat_format(template: Template) -> ChatFormat:
    # Every Qwen3 has the tags, even under a template that never writes them.
    return with_reasoning(generic_format(template), template, REASONING_TAGS)

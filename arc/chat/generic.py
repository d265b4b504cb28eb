"""The chat format that a template implies, with tools even where it knows nothing of them."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

from arc.chat.calls.json_calls import JsonCalls
from arc.chat.format import ChatFormat, Conversation
from arc.chat.template import Template, developer_as_system
from arc.types.errors import RequestError

TAGGED_CALLS = JsonCalls("<tool_call>", "</tool_call>")
TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
EFFORT_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def generic_format(template: Template) -> ChatFormat:
    return with_reasoning(_format_with_tools(template), template)


def with_reasoning(base: ChatFormat, template: Template, tags: tuple[str, str] | None = None) -> ChatFormat:
    """Adds reasoning between these tags, or else between the known ones that the template mentions."""
    tags = tags or next((pair for pair in REASONING_TAGS if any(map(template.mentions, pair))), None)
    if tags is None or base.reasoning_tags == tags:
        return base
    efforts: dict[str, dict[str, Any]] = {}
    if template.mentions("enable_thinking"):
        efforts = {level: {"enable_thinking": level != "none"} for level in ("none", *EFFORT_LEVELS)}
    if template.mentions("reasoning_effort"):
        efforts |= {level: efforts.get(level, {}) | {"reasoning_effort": level} for level in EFFORT_LEVELS}
    return replace(
        base,
        summary=f"{base.summary}; reasoning between {tags[0]} tags",
        reasoning_tags=tags,
        efforts=efforts,
        control_tokens=(*base.control_tokens, *tags),
    )


def render_with_calls(template: Template, syntax: JsonCalls) -> Callable[[Conversation], str]:
    """The template's `render`. If it would drop a history's calls, they are written into the content."""

    def render(conversation: Conversation) -> str:
        messages = [_spell_out_calls(message, syntax) for message in conversation.messages]
        return template.render(replace(conversation, messages=messages))

    return template.render if template.mentions("tool_calls") else render


def _format_with_tools(template: Template) -> ChatFormat:
    if not template.exists:
        return ChatFormat(summary="none: the checkpoint has no chat template", render=template.render)
    # <function=...> between the same tags is another syntax.
    if template.mentions("<tool_call>") and not template.mentions("<function="):
        return ChatFormat(
            summary="the checkpoint's template; tool calls are JSON between <tool_call> tags",
            render=render_with_calls(template, TAGGED_CALLS),
            tools=TAGGED_CALLS,
            control_tokens=TOOL_TAGS,
        )
    if template.mentions("tool_calls"):
        summary = "the checkpoint's template; no tools, since its call syntax is unknown"
        return ChatFormat(summary=summary, render=template.render)
    role = "system" if _shows_system_prompt(template) else "user"
    return ChatFormat(
        summary=f"the checkpoint's template; it has no tools, so Arc describes them in the {role} message",
        render=lambda conversation: template.render(_spell_out_tools(conversation, role)),
        tools=TAGGED_CALLS,
        control_tokens=TOOL_TAGS,
    )


def _shows_system_prompt(template: Template) -> bool:
    messages = [{"role": "system", "content": "Be_brief"}, {"role": "user", "content": "Hi"}]
    try:
        return "Be_brief" in template.render(Conversation(messages=messages))
    except RequestError:
        return False


def _spell_out_tools(conversation: Conversation, role: str) -> Conversation:
    """The same conversation in plain text, with the tools described in the first message of `role`."""
    messages: list[dict[str, Any]] = []
    for _, group in groupby(conversation.messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):  # one turn, since roles may have to alternate
            messages.append({"role": "user", "content": "\n".join(map(_spell_out_result, run))})
        else:
            messages += map(_spell_out_calls, run)
    if conversation.tools:
        tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
        parts, messages = [_INSTRUCTIONS.format(tools=tools)], developer_as_system(messages)
        if messages and messages[0]["role"] == "system":
            parts.insert(0, messages.pop(0)["content"])
        if messages and messages[0]["role"] == role == "user":
            parts.append(messages.pop(0)["content"])
        messages.insert(0, {"role": role, "content": "\n\n".join(parts)})
    return replace(conversation, messages=messages, tools=[])


def _spell_out_result(message: dict[str, Any]) -> str:
    text: str = message["content"]
    return f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text


def _spell_out_calls(message: dict[str, Any], syntax: JsonCalls = TAGGED_CALLS) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    return {**message, "content": "\n".join(filter(None, [message["content"], syntax.write(calls)]))}

"""The chat format that a template implies, with tools even where it knows nothing of them."""

import json
from dataclasses import replace
from itertools import groupby
from typing import Any

from arc.chat.format import ChatFormat, Conversation
from arc.chat.json_calls import JsonCalls
from arc.chat.template import Template

TAGGED_CALLS = JsonCalls("<tool_call>", "</tool_call>")
TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def generic_format(template: Template) -> ChatFormat:
    if not template.exists:
        return ChatFormat(summary="none: the checkpoint has no chat template", render=template.render)
    # <function=...> between the same tags is another syntax.
    if template.mentions("<tool_call>") and not template.mentions("<function="):
        return ChatFormat(
            summary="the checkpoint's template; tool calls are JSON between <tool_call> tags",
            render=template.render,
            tools=TAGGED_CALLS,
            control_tokens=TOOL_TAGS,
        )
    if template.mentions("tool_calls"):
        summary = "the checkpoint's template; no tools, since its call syntax is unknown"
        return ChatFormat(summary=summary, render=template.render)
    return ChatFormat(
        summary="the checkpoint's template; it has no tools, so Arc describes them in the system message",
        render=lambda conversation: template.render(_spell_out_tools(conversation)),
        tools=TAGGED_CALLS,
        control_tokens=TOOL_TAGS,
    )


def _spell_out_tools(conversation: Conversation) -> Conversation:
    """The same conversation in plain system, user and assistant text."""
    messages: list[dict[str, Any]] = []
    for are_results, run in groupby(conversation.messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += map(_spell_out_calls, run)
    if conversation.tools:
        tools = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
        system = _INSTRUCTIONS.format(tools=tools)
        if messages[0]["role"] in ("system", "developer"):
            system = f"{messages.pop(0)['content']}\n\n{system}"
        messages.insert(0, {"role": "system", "content": system})
    return replace(conversation, messages=messages, tools=[])


def _spell_out_calls(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}

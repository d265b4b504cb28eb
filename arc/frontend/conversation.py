"""Fits a chat request to one model's chat format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from arc.chat.format import ChatFormat, Conversation, ToolSyntax, ToolUse
from arc.chat.generic import EFFORT_LEVELS
from arc.frontend.notices import warn_once
from arc.frontend.request import ChatRequest
from arc.types.errors import RequestError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def tool_use(request: ChatRequest, chat_format: ChatFormat) -> tuple[ToolSyntax, ToolUse] | None:
    """How the reply writes calls, and which it may make. None if it can make none."""
    functions = [tool["function"] for tool in request.conversation.tools]
    schemas = {function["name"]: function.get("parameters") or _NO_PARAMETERS for function in functions}
    if len(schemas) < len(functions):
        raise RequestError("two tools have the same name", "tools")
    if request.tool_choice == "none" or (request.tool_choice == "auto" and not functions):
        return None
    if not functions:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if chat_format.tools is None:
        raise RequestError("this model's chat format has no tools", "tools")
    allowed = request.allowed_tools if request.forced_tool is None else [request.forced_tool]
    for name in allowed or ():
        if name not in schemas:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    if allowed is not None:
        if not allowed:
            raise RequestError('tool_choice allows no tool; use "none"', "tool_choice")
        schemas = {name: schemas[name] for name in allowed}
    strict = {
        function["name"] for function in functions if function.get("strict")
    } | request.tool_schemas.keys()
    lax = frozenset(schemas.keys() - strict)
    return chat_format.tools, ToolUse(
        schemas={name: request.tool_schemas.get(name, schema) for name, schema in schemas.items()},
        required=request.tool_choice == "required",
        parallel=request.parallel_tool_calls and request.forced_tool is None,
        # Also if some are not allowed: only a grammar keeps the model from those.
        strict=len(lax) < len(functions),
        lax=lax,
    )


def shown_conversation(request: ChatRequest, chat_format: ChatFormat) -> Conversation:
    """The conversation as the model is shown it: with its effort and schema, and only usable tools."""
    conversation, options = request.conversation, request.conversation.options
    for at, message in enumerate(conversation.messages):
        if chat_format.tools is None and (message.get("tool_calls") or message["role"] == "tool"):
            raise RequestError(f"messages[{at}]: this model's chat format has no tools", "messages")
    if (effort := request.reasoning_effort) is not None:
        options = {**_effort_options(effort, request.effort_param, chat_format), **options}
    tools = [] if request.tool_choice == "none" else conversation.tools
    schema = request.settings.response_schema
    return replace(conversation, tools=tools, options=options, response_schema=schema)


def _effort_options(effort: str, param: str, chat_format: ChatFormat) -> Mapping[str, Any]:
    """The template options for an effort. Clients send the usual levels to any model, so those pass."""
    if effort in chat_format.efforts:
        return chat_format.efforts[effort]
    accepted = dict.fromkeys(("none", *EFFORT_LEVELS, *chat_format.efforts))
    if effort not in accepted:
        raise RequestError(f"{param}: there is no effort {effort!r}; use {', '.join(accepted)}", param)
    reason = "its template has no switch for it" if chat_format.reasoning_tags else "it does not reason"
    warn_once(f"the reasoning effort {effort!r} has no effect on this model: {reason}")
    return {}

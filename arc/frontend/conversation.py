"""Fits a chat request to one model's chat format."""

from dataclasses import replace

from arc.chat.format import ChatFormat, Conversation, ToolSyntax, ToolUse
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
    lax = frozenset(function["name"] for function in functions if not function.get("strict"))
    if (name := request.forced_tool) is not None:
        if name not in schemas:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
        return chat_format.tools, ToolUse(
            schemas={name: schemas[name]}, required=True, parallel=False, lax=lax
        )
    return chat_format.tools, ToolUse(
        schemas=schemas,
        required=request.tool_choice == "required",
        parallel=request.parallel_tool_calls,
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
        if effort not in chat_format.efforts:
            param, accepted = request.effort_param, ", ".join(chat_format.efforts) or "no setting"
            raise RequestError(f"{param}: this model has no effort {effort!r}; it has {accepted}", param)
        options = {**chat_format.efforts[effort], **options}
    tools = [] if request.tool_choice == "none" else conversation.tools
    schema = request.settings.response_schema
    return replace(conversation, tools=tools, options=options, response_schema=schema)

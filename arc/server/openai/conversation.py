"""From the chat fields of a request to what a chat format takes."""

from typing import Any

import msgspec

from arc.chat.format import ChatFormat, ToolSyntax, ToolUse
from arc.server.openai import wire
from arc.types.errors import RequestError

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def plain_messages(messages: list[wire.Message], chat_format: ChatFormat) -> list[dict[str, Any]]:
    return [_plain(message, f"messages[{at}]", chat_format) for at, message in enumerate(messages)]


def _plain(message: wire.Message, where: str, chat_format: ChatFormat) -> dict[str, Any]:
    if message.function_call is not None or message.audio is not None:
        raise RequestError(f"{where}: function_call and audio are not supported", "messages")
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{where} has no content", "messages")
    if (message.tool_calls or message.role == "tool") and chat_format.tools is None:
        raise RequestError(f"{where}: this model's chat format has no tools", "messages")
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = "\n".join(_text(part, where) for part in content)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_plain_call(call) for call in message.tool_calls],
    }
    return {"role": message.role, "content": content} | {
        key: value for key, value in optional.items() if value
    }


def _text(part: wire.Part, where: str) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    if text is None:
        raise RequestError(
            f"{where} has a {part.type!r} part with no text; this model reads only text", "messages"
        )
    return text


def _plain_call(call: wire.ToolCall) -> dict[str, Any]:
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):
        # Arguments that a model botched come back in the history, with the tool's complaint about them.
        try:
            arguments = wire.load_json(arguments.strip().encode() or b"{}")
        except RequestError:
            arguments = None
        if not isinstance(arguments, dict):
            arguments = {"arguments": call.function.arguments}
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def tool_use(request: wire.ChatRequest, chat_format: ChatFormat) -> tuple[ToolSyntax, ToolUse] | None:
    """None if this reply cannot call tools."""
    try:
        functions = [tool.function for tool in msgspec.convert(request.tools, list[wire.Tool])]
    except msgspec.ValidationError as error:
        raise RequestError(str(error).replace("`$", "`tools"), "tools") from error
    schemas = {function.name: function.parameters or _NO_PARAMETERS for function in functions}
    if len(schemas) < len(functions):
        raise RequestError("two tools have the same name", "tools")
    choice = request.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise RequestError("tool_choice asks for a call, but there are no tools", "tool_choice")
    if chat_format.tools is None:
        raise RequestError("this model's chat format has no tools", "tools")
    if isinstance(choice, wire.Tool):
        if (name := choice.function.name) not in schemas:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
        return chat_format.tools, ToolUse(schemas={name: schemas[name]}, required=True, parallel=False)
    return chat_format.tools, ToolUse(
        schemas=schemas,
        required=choice == "required",
        parallel=request.parallel_tool_calls,
        strict=any(function.strict for function in functions),
    )


def template_options(request: wire.ChatRequest, chat_format: ChatFormat) -> dict[str, Any]:
    effort, param = request.reasoning_effort, "reasoning_effort"
    if effort is None and (reasoning := request.reasoning):
        switched = {True: "medium", False: "none", None: None}[reasoning.enabled]
        effort, param = reasoning.effort or switched, "reasoning"
    if effort is None:
        return request.chat_template_kwargs
    if effort not in chat_format.efforts:
        accepted = ", ".join(chat_format.efforts) or "no setting"
        raise RequestError(f"{param}: this model has no effort {effort!r}; it has {accepted}", param)
    return {**chat_format.efforts[effort], **request.chat_template_kwargs}


def response_schema(response_format: wire.ResponseFormat | None) -> dict[str, Any] | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise RequestError("a response_format of type json_schema needs json_schema", "response_format")
    return response_format.json_schema.schema

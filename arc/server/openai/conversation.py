"""Translates the chat fields of a body into the frontend's request."""

from typing import Any

import msgspec

from arc.chat.format import Conversation
from arc.frontend.request import ChatRequest, Settings
from arc.server.body import load_json
from arc.server.openai import wire
from arc.types.errors import RequestError


def chat_request(body: wire.ChatBody, settings: Settings) -> ChatRequest:
    request = ChatRequest(
        conversation=conversation(body),
        settings=settings,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort,
    )
    if isinstance(body.tool_choice, wire.Tool):
        request.tool_choice, request.forced_tool = "required", body.tool_choice.function.name
    else:
        request.tool_choice = body.tool_choice
    if body.reasoning_effort is None and body.reasoning:
        switched = {True: "medium", False: "none", None: None}[body.reasoning.enabled]
        request.reasoning_effort, request.effort_param = body.reasoning.effort or switched, "reasoning"
    return request


def conversation(body: wire.ChatBody | wire.TokenizeBody) -> Conversation:
    try:
        msgspec.convert(body.tools, list[wire.Tool])
    except msgspec.ValidationError as error:
        raise RequestError(str(error).replace("`$", "`tools"), "tools") from error
    return Conversation(
        messages=[_message(message, f"messages[{at}]") for at, message in enumerate(body.messages or ())],
        tools=body.tools,
        options=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
    )


def _message(message: wire.Message, where: str) -> dict[str, Any]:
    if message.function_call is not None or message.audio is not None:
        raise RequestError(f"{where}: function_call and audio are not supported", "messages")
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{where} has no content", "messages")
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = "\n".join(_text(part, where) for part in content)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls],
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content, **present}


def _text(part: wire.Part, where: str) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    if text is None:
        raise RequestError(
            f"{where} has a {part.type!r} part with no text; this model reads only text", "messages"
        )
    return text


def _call(call: wire.ToolCall) -> dict[str, Any]:
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):
        # Arguments that a model botched come back in the history, with the tool's complaint about them.
        try:
            arguments = load_json(arguments.strip().encode() or b"{}")
        except RequestError:
            arguments = None
        if not isinstance(arguments, dict):
            arguments = {"arguments": call.function.arguments}
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}

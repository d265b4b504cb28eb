"""Translates a Responses body into the frontend's request."""

from typing import Any

import msgspec

from arc.chat.format import Conversation
from arc.frontend.notices import warn_once
from arc.frontend.request import ChatRequest
from arc.server.body import MAX_BODY_BYTES
from arc.server.fields import convert
from arc.server.history import History, Message, not_text
from arc.server.responses import wire
from arc.server.responses.recent import recent_items
from arc.server.responses.tools import INPUT, Toolbox, apply_choice, shown_name
from arc.types.errors import RequestError


def chat_request(body: wire.ResponsesBody, toolbox: Toolbox) -> ChatRequest:
    """All of the request but its messages."""
    text, reasoning = body.text or wire.TextOptions(), body.reasoning or wire.Reasoning()
    if "message.output_text.logprobs" in body.include:
        raise RequestError("include cannot have logprobs here; /v1/chat/completions has them", "include")
    if text.verbosity != "medium":
        warn_once("text.verbosity has no effect: say in the prompt how long an answer should be")
    if body.truncation == "auto":
        warn_once("truncation has no effect: a prompt that is too long is refused, and never cut")
    request = ChatRequest(
        conversation=Conversation(messages=[], tools=toolbox.functions, options=body.chat_template_kwargs),
        settings=body.settings(
            max_tokens=body.max_output_tokens, response_schema=_schema(text.format), format_param="text"
        ),
        tool_schemas=toolbox.schemas,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=reasoning.effort,
        effort_param="reasoning",
        messages_param="input",
        thinking_budget=body.thinking_token_budget,
    )
    if reasoning.max_tokens is not None:
        request.switch_thinking(True)
        request.thinking_budget = reasoning.max_tokens
    apply_choice(request, body.tool_choice)
    return request


def _schema(answer_format: wire.Format | None) -> dict[str, Any] | None:
    if answer_format is None or answer_format.type == "text":
        return None
    if answer_format.type == "json_object":
        return {"type": "object"}
    if answer_format.schema is None:
        raise RequestError("a text.format of type json_schema needs a schema", "text")
    return answer_format.schema


def messages(body: wire.ResponsesBody) -> list[Message]:
    history = History()
    if body.instructions:
        history.start("system", body.instructions)
    if isinstance(body.input, str):
        history.start("user", body.input)
    else:
        for at, item in enumerate(_with_references_resolved(body.input)):
            _add_item(history, item, f"input[{at}]")
    if not (turns := history.messages()):
        raise RequestError("input is missing or empty", "input")
    return turns


def _with_references_resolved(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    resolved, room = [], MAX_BODY_BYTES
    for at, item in enumerate(items):
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            if (data := recent_items.get(convert(item, wire.Reference, f"input[{at}]").id)) is None:
                raise RequestError(
                    f"input[{at}] refers to an item that this server does not hold: Arc stores no "
                    "conversations. Send the item itself, as clients do when given store: false",
                    "input",
                )
            if (room := room - len(data)) < 0:
                raise RequestError(f"input refers to more than {MAX_BODY_BYTES} bytes of items", "input")
            item = msgspec.json.decode(data)
        resolved.append(item)
    return resolved


def _add_item(history: History, item: dict[str, Any], where: str) -> None:
    kind = item.get("type", "message")
    if kind == "message":
        message = convert(item, wire.Message, where)
        # A reply's reasoning, text and calls come as several items, and are one message.
        add = history.add_text if message.role == "assistant" else history.start
        add(message.role, _text(message.content, where))
    elif kind == "reasoning":
        thought = convert(item, wire.ReasoningItem, where)
        if text := _text(thought.content or thought.summary, where):
            history.add_reasoning(text)
    elif kind in ("function_call", "custom_tool_call"):
        call = convert(item, wire.Call, where)
        arguments = call.arguments if kind == "function_call" else {INPUT: call.input}
        history.add_call(call.call_id, shown_name(call.name, call.namespace), arguments)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = convert(item, wire.CallOutput, where)
        history.add_result(result.call_id, _text(result.output, where))
    else:
        raise RequestError(
            f"{where} has the type {str(kind)[:100]!r}; send only messages, reasoning, "
            "and the calls and outputs of functions and custom tools",
            "input",
        )


def _text(content: str | list[wire.Part], where: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise not_text(where, part.type)
        texts.append(text)
    return "\n".join(texts)

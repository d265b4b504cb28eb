"""Translates a Messages body into the frontend's request."""

from typing import Any

from arc.chat.format import Conversation
from arc.frontend.notices import warn_once
from arc.frontend.request import ChatRequest
from arc.server.anthropic import wire
from arc.server.fields import convert
from arc.server.history import History, Message, function_tool, leave_out_tool, not_text
from arc.types.errors import RequestError

# Claude Code starts its system prompt with this label. It varies, and would defeat the prefix cache.
_BILLING_LABEL = "x-anthropic-billing-header:"


def chat_request(body: wire.MessagesBody) -> ChatRequest:
    config, choice = body.output_config or wire.OutputConfig(), body.tool_choice or wire.ToolChoice()
    answer_format = config.format or body.output_format
    messages = _messages(body)
    request = ChatRequest(
        conversation=Conversation(
            messages=messages,
            tools=_tools(body.tools, choice),
            options=body.chat_template_kwargs,
            continue_final_message=messages[-1]["role"] == "assistant",
        ),
        settings=body.settings(
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            response_schema=answer_format.schema if answer_format else None,
            format_param="output_config",
        ),
        tool_choice="required"
        if choice.type in ("any", "tool")
        else "none"
        if choice.type == "none"
        else "auto",
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=config.effort,
        effort_param="output_config",
    )
    if choice.type == "tool":
        if choice.name is None:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice")
        request.forced_tool = choice.name
    if body.thinking:
        request.switch_thinking(body.thinking.type != "disabled")
        request.thinking_budget = body.thinking.budget_tokens
    if body.context_management:
        warn_once("context_management has no effect: the model is shown the history as it was sent")
    return request


def _tools(tools: list[dict[str, Any]], choice: wire.ToolChoice) -> list[dict[str, Any]]:
    functions = []
    for at, fields in enumerate(tools):
        if (kind := fields.get("type", "custom")) == "custom":
            tool = convert(fields, wire.Tool, f"tools[{at}]")
            functions.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        elif choice.type == "tool" and choice.name == fields.get("name"):
            raise RequestError(
                f"tool_choice forces tools[{at}], which only Anthropic's service has; "
                "send a tool with an input_schema, and run it in the client",
                "tool_choice",
            )
        else:
            leave_out_tool(str(kind))
    return functions


def _messages(body: wire.MessagesBody) -> list[Message]:
    history = History()
    for text in _texts(body.system, "system"):
        if text and not (text.startswith(_BILLING_LABEL) and "\n" not in text.strip()):
            history.add_text("system", text)
    for at, message in enumerate(body.messages):
        content = message.content or ""
        for number, block in enumerate(
            [{"type": "text", "text": content}] if isinstance(content, str) else content
        ):
            _add_block(history, message.role, block, f"messages[{at}].content[{number}]")
    if not (messages := history.messages()):
        raise RequestError("messages has nothing that this model can read", "messages")
    return messages


def _add_block(history: History, role: str, block: dict[str, Any], where: str) -> None:
    kind = convert(block, wire.Typed, where).type
    owner = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}.get(kind, role)
    if role != owner:
        raise RequestError(f"{where}: a {kind} block belongs in a message of the {owner}", "messages")
    if kind == "thinking":
        history.add_reasoning(convert(block, wire.ThinkingBlock, where).thinking)
    elif kind == "tool_use":
        call = convert(block, wire.ToolUseBlock, where)
        history.add_call(call.id, call.name, call.input)
    elif kind == "tool_result":
        result = convert(block, wire.ToolResultBlock, where)
        text = "\n".join(_texts(result.content, f"{where}.content"))
        history.add_result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
    elif kind != "redacted_thinking":  # which only its vendor can read
        history.add_text(role, _text(block, where))


def _texts(blocks: wire.Blocks, where: str) -> list[str]:
    if isinstance(blocks, str):
        return [blocks]
    return [_text(block, f"{where}[{at}]") for at, block in enumerate(blocks)]


def _text(block: dict[str, Any], where: str) -> str:
    kind = convert(block, wire.Typed, where).type
    if kind == "text":
        return convert(block, wire.TextBlock, where).text
    if kind == "document":
        document = convert(block, wire.DocumentBlock, where)
        if (source := document.source).type in ("text", "content"):
            texts = [
                document.title,
                document.context,
                source.data,
                *_texts(source.content, f"{where}.source"),
            ]
            return "\n".join(filter(None, texts))
    raise not_text(where, kind)

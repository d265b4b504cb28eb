"""Translates the chat fields of a body into the frontend's request."""

from typing import Any, Literal

from arc.chat.format import Conversation
from arc.frontend.request import ChatRequest, Settings
from arc.server.fields import convert
from arc.server.history import not_text, tool_call
from arc.server.openai import wire
from arc.types.errors import RequestError


def chat_request(body: wire.ChatBody, settings: Settings) -> ChatRequest:
    request = ChatRequest(
        conversation=conversation(body), settings=settings, parallel_tool_calls=body.parallel_tool_calls
    )
    _choose_tools(request, body.tool_choice)
    _choose_reasoning(request, body)
    return request


def _choose_tools(
    request: ChatRequest, choice: Literal["auto", "none", "required"] | wire.ToolChoice
) -> None:
    if isinstance(choice, str):
        request.tool_choice = choice
    elif choice.type == "function" and choice.function:
        request.tool_choice, request.forced_tool = "required", choice.function.name
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        request.tool_choice = choice.allowed_tools.mode
        request.allowed_tools = [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        raise RequestError(f"a tool_choice of type {choice.type} needs a field of that name", "tool_choice")


def _choose_reasoning(request: ChatRequest, body: wire.ChatBody) -> None:
    """Reads OpenAI's, OpenRouter's, DeepSeek's and vLLM's spellings."""
    reasoning = body.reasoning or wire.Reasoning()
    request.reasoning_effort = body.reasoning_effort
    if body.reasoning_effort is None and body.reasoning:
        request.reasoning_effort, request.effort_param = reasoning.effort, "reasoning"
    if body.thinking:
        request.switch_thinking(body.thinking.type != "disabled")
    elif request.reasoning_effort is None and (reasoning.enabled, reasoning.max_tokens) != (None, None):
        request.switch_thinking(reasoning.enabled is not False)
    budgets = (
        body.thinking_token_budget,
        reasoning.max_tokens,
        body.thinking and body.thinking.budget_tokens,
    )
    request.thinking_budget = min((budget for budget in budgets if isinstance(budget, int)), default=None)


def conversation(body: wire.ChatBody | wire.TokenizeBody) -> Conversation:
    convert(body.tools, list[wire.Tool], "tools")
    messages = body.messages or []
    continues = body.continue_final_message or messages[-1].prefix
    if continues and body.add_generation_prompt:
        raise RequestError(
            "add_generation_prompt starts a new turn, so leave it out to continue the last message",
            "add_generation_prompt",
        )
    return Conversation(
        messages=[_message(message, f"messages[{at}]") for at, message in enumerate(messages)],
        tools=body.tools,
        options=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=continues,
    )


def _message(message: wire.Message, where: str) -> dict[str, Any]:
    if message.function_call is not None or message.audio is not None:
        raise RequestError(
            f"{where}: function_call and audio are not supported; use tool_calls and text", "messages"
        )
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{where} has no content", "messages")
    content = message.content or message.refusal or ""
    if not isinstance(content, str):
        content = "\n".join(_text(part, where) for part in content)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            tool_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls
        ],
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content, **present}


def _text(part: wire.Part, where: str) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    if text is None:
        raise not_text(where, part.type)
    return text

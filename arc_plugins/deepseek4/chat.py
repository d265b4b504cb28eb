"""V4's prompt format. Its checkpoints ship no template; the wording is DeepSeek's (MIT licence)."""

# ruff: noqa: RUF001

from itertools import groupby
from typing import Any

from arc.plugins import RequestError
from arc.plugins.chat import ChatFormat, Conversation, Template
from arc_plugins.deepseek4 import wording
from arc_plugins.deepseek4.dsml import DSML, DsmlCalls, to_json, write_calls

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, REMINDER, ACTION = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>", "<｜action｜>"
THINK, END_THINK = "<think>", "</think>"
ASKING_ROLES = ("user", "developer")

Message = dict[str, Any]


def chat_format(template: Template) -> ChatFormat:
    thinks = {level: {"thinking": True} for level in ("minimal", "low", "medium", "high")}
    hardest = {level: {"thinking": True, "reasoning_effort": "max"} for level in ("xhigh", "max")}
    return ChatFormat(
        summary="DeepSeek V4's own, with DSML tool calls; it thinks only if reasoning_effort asks",
        render=render,
        tools=DsmlCalls(),
        reasoning_tags=(THINK, END_THINK),
        efforts={"none": {"thinking": False}, **thinks, **hardest},
        control_tokens=(THINK, END_THINK, DSML, USER, ASSISTANT, REMINDER, ACTION),
    )


def render(conversation: Conversation) -> str:
    thinking, hardest = _mode(conversation.options)
    messages = _prepare(conversation)
    last_question = max((at for at, m in enumerate(messages) if m["role"] in ASKING_ROLES), default=-1)
    # A chain of tool calls needs all its reasoning. Otherwise only the current turn keeps any.
    thinks_from = 0 if any(message.get("tools") for message in messages) else last_question
    pieces = [BOS, wording.EFFORT_MAX] if hardest else [BOS]
    for at, message in enumerate(messages):
        role, thinks = message["role"], thinking and at >= thinks_from
        if role == "developer" and thinking and not thinks:
            continue
        pieces.append(_write(message, thinks))
        if at + 1 < len(messages):
            opens = role in ASKING_ROLES and messages[at + 1]["role"] in ("assistant", "latest_reminder")
        else:
            opens = role in (*ASKING_ROLES, "system") and conversation.add_generation_prompt
        if opens:
            pieces += [ASSISTANT, THINK if thinks else END_THINK]
            if message.get("task") == "action":
                pieces.append(ACTION)
    return "".join(pieces)


def _mode(options: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the model thinks, and whether at its highest effort."""
    if unknown := options.keys() - {"thinking", "enable_thinking", "reasoning_effort"}:
        raise RequestError(
            f"chat_template_kwargs: this model has no {min(unknown)!r}; it has thinking and reasoning_effort",
            "chat_template_kwargs",
        )
    effort = options.get("reasoning_effort")
    thinking = options.get("enable_thinking", options.get("thinking", effort is not None))
    if not isinstance(thinking, bool) or effort not in (None, "high", "max"):
        raise RequestError(
            "chat_template_kwargs: thinking is true or false, and reasoning_effort is 'high' or 'max'",
            "chat_template_kwargs",
        )
    return thinking, thinking and effort == "max"


def _prepare(conversation: Conversation) -> list[Message]:
    """Makes each run of user and tool messages one turn, and puts what the request declares on the first."""
    messages: list[Message] = []
    for is_turn, group in groupby(conversation.messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        calls = messages[-1].get("tool_calls", []) if messages else []
        messages += [_merge(run, calls)] if is_turn else run
    declared = {"tools": conversation.tools, "response_format": conversation.response_schema}
    if declared := {key: value for key, value in declared.items() if value}:
        system = messages.pop(0) if messages and messages[0]["role"] == "system" else {"content": ""}
        messages.insert(0, {**system, "role": "system", **declared})
    return messages


def _merge(run: list[Message], calls: list[Message]) -> Message:
    """Joins messages into one user turn. Results follow their calls' order, since the model sees no ids."""
    order = {call.get("id"): at for at, call in enumerate(calls)}
    results = [message for message in run if message["role"] == "tool"]
    results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
    parts = [
        f"<tool_result>{results.pop(0)['content']}</tool_result>" if m["role"] == "tool" else m["content"]
        for m in run
    ]
    return {"role": "user", "content": "\n\n".join(parts), "task": run[-1].get("task")}


def _write(message: Message, thinks: bool) -> str:
    role, text = message["role"], message["content"]
    if role == "assistant":
        reasoning = message.get("reasoning_content", "")
        if END_THINK in text:  # a client sent the reply back unparsed
            inline, _, text = text.rpartition(END_THINK)
            reasoning = reasoning or inline.removeprefix(THINK)
        thought = reasoning + END_THINK if thinks else ""
        return thought + text + write_calls(message.get("tool_calls", [])) + EOS
    if tools := message.get("tools"):
        schemas = "\n".join(to_json(tool["function"]) for tool in tools)
        text += f"\n\n{wording.TOOLS_HEADER}{schemas}{wording.TOOLS_FOOTER}"
    if schema := message.get("response_format"):
        text += f"\n\n{wording.RESPONSE_FORMAT_HEADER}{to_json(schema)}"
    return {"system": "", "latest_reminder": REMINDER}.get(role, USER) + text

"""V4's prompt format. Its checkpoints ship no template; the wording is DeepSeek's (MIT licence)."""

# ruff: noqa: RUF001

from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from arc.plugins import ArcError, RequestError
from arc.plugins.chat import ChatFormat, Conversation, Template, developer_as_system
from arc_plugins.deepseek4 import wording
from arc_plugins.deepseek4.dsml import DSML, DsmlCalls, to_json, write_calls

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, REMINDER, ACTION = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>", "<｜action｜>"
THINK, END_THINK = "<think>", "</think>"
ASKING_ROLES = ("user", "developer")

Message = dict[str, Any]


class Efforts(NamedTuple):
    """The levels of one release's encoder."""

    name: str
    preambles: dict[str, str]  # by the encoder's own levels
    aliases: dict[str, str]  # the API's other levels


PREVIEW = Efforts(
    "the preview",
    {"high": "", "max": wording.EFFORT_MAX},
    {"minimal": "high", "low": "high", "medium": "high", "xhigh": "max"},
)
JULY = Efforts(
    "0731",
    {"low": "", "high": wording.EFFORT_MAX, "max": wording.EFFORT_BEYOND_MAX},
    {"minimal": "low", "medium": "low", "xhigh": "high"},
)


def chat_format(template: Template) -> ChatFormat:
    efforts = _efforts(template)
    levels = {level: level for level in efforts.preambles} | efforts.aliases
    thinks = {name: {"thinking": True, "reasoning_effort": level} for name, level in levels.items()}
    prompts = "--chat-template" if template.is_override else "DeepSeek V4's own"
    return ChatFormat(
        summary=f"{prompts}, with DSML tool calls; it thinks only if asked, at the efforts of {efforts.name}",
        render=template.render if template.is_override else partial(render, efforts=efforts),
        tools=DsmlCalls(),
        reasoning_tags=(THINK, END_THINK),
        efforts={"none": {"thinking": False}, **thinks},
        control_tokens=(THINK, END_THINK, DSML, USER, ASSISTANT, REMINDER, ACTION),
    )


def _efforts(template: Template) -> Efforts:
    """The levels of the encoder that the checkpoint ships, which is read as text and never run."""
    if (checkpoint := template.checkpoint) is None:
        return PREVIEW
    with suppress(ArcError):  # a model that is otherwise whole in the cache must start offline
        if encoder := checkpoint.file("encoding/encoding_dsv4.py"):
            return JULY if b"Beyond maximum" in encoder.read_bytes() else PREVIEW
    # Only a guess, since the preview's weights were also published with this drafter.
    return JULY if "dspark_block_size" in checkpoint.config else PREVIEW


def render(conversation: Conversation, efforts: Efforts = PREVIEW) -> str:
    thinking, preamble = _mode(conversation.options, efforts)
    messages = _prepare(conversation)
    last_question = max((at for at, m in enumerate(messages) if m["role"] in ASKING_ROLES), default=-1)
    # A chain of tool calls needs all its reasoning. Otherwise only the current turn keeps any.
    thinks_from = -1 if any(message.get("tools") for message in messages) else last_question
    pieces, previous = [BOS, preamble], {"role": ""}
    opens = conversation.add_generation_prompt and not (messages and messages[-1]["role"] == "assistant")
    for at, message in enumerate([*messages, None] if opens else messages):  # None is the reply to come
        role, thinks = message["role"] if message else "assistant", thinking and at > thinks_from
        # A reminder that follows a question stands inside the assistant's turn, and so opens it.
        reminds = role == "latest_reminder" and previous["role"] in ASKING_ROLES
        if reminds or (role == "assistant" and previous["role"] != "latest_reminder"):
            pieces += [ASSISTANT, THINK if thinks else END_THINK]
            if previous.get("task") == "action":
                pieces.append(ACTION)
        if message:
            pieces.append(_write(previous := message, thinks))
    return "".join(pieces)


def _mode(options: dict[str, Any], efforts: Efforts) -> tuple[bool, str]:
    """Whether the model thinks, and the preamble of its effort."""
    if unknown := options.keys() - {"thinking", "enable_thinking", "reasoning_effort"}:
        raise RequestError(
            f"chat_template_kwargs: this model has no {min(unknown)!r}; it has thinking and reasoning_effort",
            "chat_template_kwargs",
        )
    effort = options.get("reasoning_effort")
    switches = [value for key, value in options.items() if key != "reasoning_effort"]
    thinking = switches[-1] if switches else effort is not None
    if not isinstance(thinking, bool) or effort not in (None, *efforts.preambles):
        levels = ", ".join(efforts.preambles)
        raise RequestError(
            f"chat_template_kwargs: thinking is true or false, and reasoning_effort is one of {levels}",
            "chat_template_kwargs",
        )
    return thinking, efforts.preambles[effort] if thinking and effort else ""


def _prepare(conversation: Conversation) -> list[Message]:
    """Makes each run of user and tool messages one turn, and puts what the request declares on the first."""
    messages: list[Message] = []
    # The encoder's `developer` is a question that brings its own tools. The API's is a system prompt.
    own_tools = any(message.get("tools") for message in conversation.messages)
    given = conversation.messages if own_tools else developer_as_system(conversation.messages)
    for is_turn, group in groupby(given, lambda message: message["role"] in ("user", "tool")):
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

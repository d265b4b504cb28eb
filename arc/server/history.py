"""Builds a conversation's messages and tools, so that it has one prompt in whichever protocol it came."""

from typing import Any

from arc.frontend.notices import warn_once
from arc.server.body import load_json
from arc.server.fields import refusal
from arc.types.errors import RequestError

Message = dict[str, Any]


def read_arguments(text: str) -> dict[str, Any]:
    """A call's arguments as an object. Those that a model botched are kept as text, under one key."""
    try:
        arguments = load_json(text.strip().encode() or b"{}")
    except RequestError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": text}


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    values = read_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": values}}


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def leave_out_tool(kind: str) -> None:
    warn_once(f"tools of the type {kind[:100]!r} are left out: only their vendor's service has them")


def not_text(where: str, kind: str) -> RequestError:
    return refusal(where, f"{where} has a {kind[:100]!r} part with no text; this model reads only text")


class History:
    """Joins the flat items or blocks of a protocol into messages."""

    def __init__(self) -> None:
        self._messages: list[Message] = []

    def start(self, role: str, *texts: str, **fields: Any) -> None:
        self._messages.append({"role": role, "content": list(texts), **fields})

    def add_text(self, role: str, text: str) -> None:
        self._turn(role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._turn("assistant").setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, text: str) -> None:
        self.start("tool", text, tool_call_id=call_id)

    def messages(self) -> list[Message]:
        messages = [{**each, "content": "\n".join(each["content"])} for each in self._messages]
        for message in messages:
            if thought := "\n".join(filter(None, message.pop("reasoning_content", ()))):
                message["reasoning_content"] = thought
        return messages

    def _turn(self, role: str) -> Message:
        """The last message if it has this role, or else a new one."""
        if not self._messages or self._messages[-1]["role"] != role:
            self.start(role)
        return self._messages[-1]

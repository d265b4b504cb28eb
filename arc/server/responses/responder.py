"""From the frontend's events to a response, or to the events of its stream."""

import secrets
import time
from dataclasses import replace
from itertools import count
from typing import Any

from msgspec import structs, to_builtins

from arc.chat.reader import Text
from arc.frontend.events import Completion, Event
from arc.frontend.generation import Generation
from arc.server.fields import parse
from arc.server.openai.responders import error_body
from arc.server.parts import Part, PartsResponder
from arc.server.protocol import ApiError, ServerEvent, Service, Tally
from arc.server.responses import wire
from arc.server.responses.conversation import chat_request, messages
from arc.server.responses.recent import recent_items
from arc.server.responses.tools import Toolbox, custom_input

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# For each type of item: what its text's events are called, and the field that has the text at the end.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponsesResponder(PartsResponder):
    def __init__(self, service: Service, body: bytes | dict[str, Any]) -> None:
        super().__init__()
        self._body = parse(wire.ResponsesBody, body)
        self._frontend, self._model = service.frontend, service.frontend.check_model(self._body.model)
        self._toolbox = Toolbox(self._body.tools)
        self._request = chat_request(self._body, self._toolbox)
        self.id = _new_id("resp")
        self.stream, self.may_be_constrained = self._body.stream, self._request.may_be_constrained
        self._created = int(time.time())
        self._output: list[dict[str, Any]] = []
        self._item: dict[str, Any] = {}  # the open one, without its text
        self._sequence = count()
        self._started = False

    def prepare(self) -> Generation:
        # The messages are not kept: references can make them far larger than the body that was counted.
        conversation = replace(self._request.conversation, messages=messages(self._body))
        return self._frontend.prepare(structs.replace(self._request, conversation=conversation), self._model)

    @staticmethod
    def tally(reply: dict[str, Any]) -> Tally:
        usage = reply["usage"]
        return Tally(reply["status"] == "incomplete", usage["input_tokens"], usage["output_tokens"])

    def send(self, name: str, /, **fields: Any) -> None:
        super().send(name, sequence_number=next(self._sequence), **fields)

    def chunks(self, events: dict[int, list[Event]]) -> list[ServerEvent]:
        if not self._started:
            self._started = True
            for name in ("response.created", "response.in_progress"):
                self.send(name, response=self.reply())
        return super().chunks(events)

    def absorb(self, completion: Completion) -> None:
        if completion.finish_reason == "stop" and not (self._item or completion.parts):
            completion.parts.append(Text(""))  # agents take a reply with no items for a fault
        super().absorb(completion)

    def open(self, part: Part) -> None:
        if part.kind == "call":
            tool = self._toolbox.find(part.name)
            item: dict[str, Any] = {"type": "custom_tool_call" if tool.custom else "function_call"}
            item |= {"call_id": _new_id("call"), "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
        elif part.kind == "reasoning":
            item = {"type": "reasoning", "summary": []}
        else:
            item = {"type": "message", "role": "assistant"}
        self._item = {"id": _new_id(_ID_PREFIXES[item["type"]]), **item}
        empty: dict[str, Any] = (
            {_TEXT_EVENTS[item["type"]][1]: ""} if part.kind == "call" else {"content": []}
        )
        added = {**self._item, **empty, "status": "in_progress"}
        self.send("response.output_item.added", output_index=part.index, item=added)
        if part.kind != "call":
            self.send("response.content_part.added", **self._place(part), part=_content(part))

    def extend(self, part: Part, text: str) -> None:
        if self._item["type"] != "custom_tool_call":  # whose text is still inside JSON
            self._send_text(part, "delta", delta=text)

    def close(self, part: Part, cut_short: bool) -> None:
        text, field = part.text, _TEXT_EVENTS[self._item["type"]][1]
        if self._item["type"] == "custom_tool_call":
            self._send_text(part, "delta", delta=(text := custom_input(text)))
        if part.kind == "call":
            self._send_text(part, "done", name=self._item["name"], **{field: text})
            item = {**self._item, field: text}
        else:
            self._send_text(part, "done", text=text)
            self.send("response.content_part.done", **self._place(part), part=_content(part))
            item = {**self._item, "content": [_content(part)]}
        item["status"] = "incomplete" if cut_short else "completed"
        self.send("response.output_item.done", output_index=part.index, item=item)
        self._output.append(item)
        if self._body.store:
            recent_items.add(item)

    def reply(self) -> dict[str, Any]:
        body, reason, defaults = self._body, self.last.finish_reason, self._frontend.defaults
        status = "in_progress" if reason is None else "incomplete" if reason == "length" else "completed"
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "model": self._model,
            "output": list(self._output),
            "usage": self._usage() if reason else None,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": defaults["temperature"] if body.temperature is None else body.temperature,
            "top_p": defaults["top_p"] if body.top_p is None else body.top_p,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "text": {"format": to_builtins(body.text and body.text.format) or {"type": "text"}},
            "metadata": body.metadata,
        }

    def last_chunks(self, error: ApiError | None) -> list[ServerEvent]:
        response = self.reply()
        if error:
            details = error_body(error)["error"]
            # The reference has these fields at the top, and OpenAI's own clients look for them in `error`.
            self.send("error", code=error.code, message=str(error), param=error.param, error=details)
            code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
            response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        self.send(f"response.{response['status']}", response=response)
        return self.take_events()

    def _place(self, part: Part) -> dict[str, Any]:
        place = {"item_id": self._item["id"], "output_index": part.index}
        return place if part.kind == "call" else {**place, "content_index": 0}

    def _send_text(self, part: Part, stage: str, **fields: Any) -> None:
        fields |= {"logprobs": []} if part.kind == "text" else {}
        self.send(f"{_TEXT_EVENTS[self._item['type']][0]}.{stage}", **self._place(part), **fields)

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _content(part: Part) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}

"""From the frontend's events to a message, or to the events of its stream."""

import secrets
from typing import Any

from arc.frontend.events import Completion
from arc.frontend.generation import Generation
from arc.server.anthropic import wire
from arc.server.anthropic.conversation import chat_request
from arc.server.fields import parse
from arc.server.history import read_arguments
from arc.server.parts import Part, PartsResponder
from arc.server.protocol import ApiError, ServerEvent, Service, Tally

_SIGNATURE = "arc"  # clients send a thought back only if it has one. It is not checked
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# The type of each kind of part's deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded")


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def count_tokens(service: Service, data: bytes) -> dict[str, Any]:
    body = parse(wire.MessagesBody, data)
    service.frontend.check_model(body.model)
    return {"input_tokens": len(service.frontend.tokenize(chat_request(body)))}


class MessagesResponder(PartsResponder):
    keep_alive = ServerEvent({"type": "ping"}, "ping")

    def __init__(self, service: Service, body: bytes | dict[str, Any]) -> None:
        super().__init__()
        fields = parse(wire.MessagesBody, body)
        self._frontend, self._model = service.frontend, service.frontend.check_model(fields.model)
        self._request = chat_request(fields)
        self.id = f"msg_{secrets.token_hex(12)}"
        self.stream, self.may_be_constrained = fields.stream, self._request.may_be_constrained
        self._blocks: list[dict[str, Any]] = []
        self._call_id = ""
        self._started = False

    def prepare(self) -> Generation:
        return self._frontend.prepare(self._request, self._model)

    @staticmethod
    def tally(reply: dict[str, Any]) -> Tally:
        usage = reply["usage"]
        prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        return Tally(reply["stop_reason"] in _CUT_SHORT, prompt_tokens, usage["output_tokens"])

    def absorb(self, completion: Completion) -> None:
        # Not before the first token, which says how much of the prompt the cache held.
        if not self._started:
            self._started, self.usage = True, completion.usage
            self.send("message_start", message=self.reply())
        super().absorb(completion)

    def open(self, part: Part) -> None:
        self._call_id = f"toolu_{secrets.token_hex(12)}"
        self.send("content_block_start", index=part.index, content_block=self._block(part, signature=""))

    def extend(self, part: Part, text: str) -> None:
        kind, field = _DELTAS[part.kind]
        self.send("content_block_delta", index=part.index, delta={"type": kind, field: text})

    def close(self, part: Part, cut_short: bool) -> None:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self.send("content_block_delta", index=part.index, delta=delta)
        self.send("content_block_stop", index=part.index)
        self._blocks.append(self._block(part, _SIGNATURE))

    def reply(self) -> dict[str, Any]:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": list(self._blocks), **self._ending(), "usage": self._usage()}

    def last_chunks(self, error: ApiError | None) -> list[ServerEvent]:
        if error:
            return [ServerEvent(error_body(error), "error")]
        self.send("message_delta", delta=self._ending(), usage=self._usage())
        self.send("message_stop")
        return self.take_events()

    def _block(self, part: Part, signature: str) -> dict[str, Any]:
        if part.kind == "call":
            return {
                "type": "tool_use",
                "id": self._call_id,
                "name": part.name,
                "input": read_arguments(part.text),
            }
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": part.text, "signature": signature}
        return {"type": "text", "text": part.text}

    def _ending(self) -> dict[str, str | None]:
        reason = self.last.finish_reason
        if reason == "length":
            limit = self._request.settings.max_tokens or self._frontend.default_max_tokens
            reason = (
                "max_tokens" if self.usage.completion_tokens >= limit else "model_context_window_exceeded"
            )
        elif reason == "stop":
            reason = "end_turn" if self.last.stop is None else "stop_sequence"
        elif reason == "tool_calls":
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": self.last.stop if reason == "stop_sequence" else None}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

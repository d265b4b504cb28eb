"""One API request in progress: the engine requests that it needs, and the answer as it forms."""

import time
from typing import Any

from arc.frontend.choice import Choice
from arc.server.openai import wire
from arc.types.errors import RequestError
from arc.types.request import Output


class Job:
    """Submit `requests` together and `absorb` their outputs. Read either `chunks` as they come, or
    `response` once `done`."""

    def __init__(self, job_id: str, model: str, body: wire.Generation, choices: list[Choice]) -> None:
        self.id = job_id
        self.stream = body.stream
        self.choices = {choice.request.id: choice for choice in choices}
        self.requests = [choice.request for choice in choices]
        options = body.stream_options or wire.StreamOptions()
        self.include_usage = options.include_usage
        self._continuous_usage = options.continuous_usage_stats
        self._first_choices = choices[:: body.n]  # a prompt counts once, however many choices share it
        self._unfinished = len(choices)
        self._fresh: dict[Choice, None] = {}  # an ordered set
        chat = isinstance(body, wire.ChatRequest)
        self._kind = "chat.completion" if chat else "text_completion"
        self._head: dict[str, Any] = {
            "id": job_id,
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    @property
    def done(self) -> bool:
        return not self._unfinished

    def absorb(self, output: Output) -> bool:
        """Returns True if the choice has ended before its engine request, which must then be cancelled."""
        choice = self.choices[output.id]
        if choice.finish_reason:
            return False
        if output.finish_reason == "error":
            raise RequestError(output.error or "the engine refused this request")
        choice.absorb(output)
        self._fresh[choice] = None
        if choice.finish_reason:
            self._unfinished -= 1
            return not output.finish_reason
        return False

    def chunks(self) -> list[dict[str, Any]]:
        """One for each choice that has moved, however far: a stream that is behind gets larger ones."""
        chunks = [{**self._head, "choices": [choice.take(streaming=True)]} for choice in self._fresh]
        self._fresh.clear()
        if self._continuous_usage:
            usage = self.usage()
            for chunk in chunks:
                chunk["usage"] = usage
        if chunks and self.done and self.include_usage:
            chunks.append({**self._head, "choices": [], "usage": self.usage()})
        return chunks

    def response(self) -> dict[str, Any]:
        choices = [choice.take(streaming=False) for choice in self.choices.values()]
        return {**self._head, "object": self._kind, "choices": choices, "usage": self.usage()}

    def usage(self) -> dict[str, Any]:
        prompt = sum(len(choice.request.prompt) for choice in self._first_choices)
        completion = sum(choice.generated for choice in self.choices.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in self._first_choices)},
        }

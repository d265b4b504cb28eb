"""Driving an OpenAI-compatible server that is not an Arc, and so reports no counters."""

import math
import random
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from arc.bench.driver.guards import Void
from arc.bench.driver.http import HttpClient, stream_events
from arc.bench.driver.target import Flight
from arc.types.request import Sampling

FRESH_TOKENS = 8


class _Choice(Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    completion_tokens: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class ForeignTarget(HttpClient):
    """Sends each sequence as a request of its own, in OpenAI's fields and `ignore_eos`."""

    model = ""  # set by `find_model`

    def find_model(self) -> str:
        """The first model that the server lists."""
        code, body = self.get("/v1/models")
        try:
            self.model = msgspec.json.decode(body, type=_Models).data[0].id
        except (msgspec.DecodeError, IndexError):
            hint = "; give --api-key" if code == 401 else ""
            raise Void("engine", f"/v1/models answered {code}, and listed no model{hint}") from None
        return self.model

    def status(self) -> None:
        return None

    def submit(self, flights: list[Flight]) -> None:
        for flight in flights:
            request = flight.request
            # There is no standard salt, so a prompt starts with tokens that no earlier run has cached.
            fresh = random.choices(range(self.vocab_size), k=min(FRESH_TOKENS, len(request.prompt)))
            body = {
                "model": self.model,
                "prompt": fresh + request.prompt[len(fresh) :],
                "max_tokens": request.max_tokens,
                "stream": True,
                "stream_options": {"include_usage": True},
                "ignore_eos": True,
                **_sampling_fields(request.sampling),
            }
            self.post(body, [flight])

    async def read(self, response: aiohttp.ClientResponse, flights: list[Flight]) -> None:
        (flight,), reason, count = flights, None, None
        async for chunk, now in stream_events(response, _Chunk):
            for choice in chunk.choices or ():
                reason = choice.finish_reason or reason
                if choice.text or not (choice.finish_reason and flight.tokens):
                    flight.receive([0], now)
            count = chunk.usage.completion_tokens if chunk.usage else count
        if reason is None:
            return
        if count is None:
            count = flight.request.max_tokens if reason == "length" else len(flight.tokens)
        flight.tokens, flight.times = [0] * count, _spread(flight.times, count)
        flight.finished = True
        self.finished.append(flight)


def _sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """OpenAI's fields, and others only where they were asked for, since a server may refuse them."""
    asked = {"top_k": sampling.top_k or None, "min_p": sampling.min_p or None, "seed": sampling.seed}
    given = {name: value for name, value in asked.items() if value is not None}
    return {"temperature": sampling.temperature, "top_p": sampling.top_p, **given}


def _spread(times: list[float], tokens: int) -> list[float]:
    """The time of each token, given that of each chunk. The first has one, and the rest equal shares."""
    return [times[math.ceil(token * (len(times) - 1) / max(tokens - 1, 1))] for token in range(tokens)]

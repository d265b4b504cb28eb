"""Carries one generation between the engine and an HTTP client."""

import asyncio
import time

import structlog
from aiohttp import web
from msgspec import json

from arc.engine.client import EngineClient
from arc.frontend.choice import Choice
from arc.frontend.generation import EngineError, Generation
from arc.server.metrics import Metrics, Timing
from arc.server.protocol import ApiError, Responder, ServerEvent
from arc.types.errors import RequestError

KEEP_ALIVE_SECONDS = 5.0
_WRITE_BYTES = 1 << 16
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def _encode(events: list[ServerEvent]) -> bytes:
    lines = []
    for event in events:
        if event.name:
            lines.append(b"event: %b\n" % event.name.encode())
        lines.append(b"data: %b\n\n" % json.encode(event.data))
    return b"".join(lines)


class Exchange:
    """Sends one reply. Outputs are absorbed as they arrive and encoded only when the client can take more,
    so a slow client delays nobody, and costs no more memory than its reply."""

    def __init__(
        self,
        responder: Responder,
        generation: Generation,
        metrics: Metrics,
        arrived: float,
        client_timeout: float,
    ) -> None:
        self.error: ApiError | None = None
        self._responder = responder
        self._generation = generation
        self._metrics = metrics
        self._timings = {choice: Timing(arrived) for choice in generation.choices}
        self._client_timeout = client_timeout
        self._tick_seconds = min(KEEP_ALIVE_SECONDS, client_timeout) / 2
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._writing = False
        self._quiet_seconds = 0.0  # since a write last began or ended

    def _on_progress(self, choice: Choice | None) -> None:
        error = self._generation.error
        if choice is not None:
            self._metrics.observe(self._timings[choice], choice, time.monotonic())
        elif isinstance(error, RequestError):
            self.error = ApiError.refusing(error)
        elif isinstance(error, EngineError):
            self.error = ApiError(500, str(error), "engine_failure")
        else:
            structlog.get_logger().error("an answer could not be read", id=self._responder.id, exc_info=error)
            self.error = ApiError(500, "the answer could not be read; see the server's log")
        if self._responder.stream or self._generation.over:
            self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _progress(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        return self._waiter

    def _tick(self, request: web.Request) -> None:
        """Wakes a quiet stream, or drops a stuck client. A timeout for each token would cost too much."""
        self._timer = self._loop.call_later(self._tick_seconds, self._tick, request)
        self._quiet_seconds += self._tick_seconds
        if not self._writing:
            self._wake()
        elif self._quiet_seconds > self._client_timeout and request.transport is not None:
            structlog.get_logger().warning("dropped a client that stopped reading", id=self._responder.id)
            request.transport.abort()

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        self._writing = True
        for start in range(0, len(data), _WRITE_BYTES):
            self._quiet_seconds = 0.0
            await response.write(data[start : start + _WRITE_BYTES])
        self._writing, self._quiet_seconds = False, 0.0

    async def run(self, request: web.Request, engine: EngineClient) -> web.StreamResponse:
        """Runs the generation and sends its reply. aiohttp cancels this when the client hangs up."""
        self._timer = self._loop.call_later(self._tick_seconds, self._tick, request)
        try:
            self._generation.start(engine, self._on_progress)
            return await (self._stream(request) if self._responder.stream else self._whole(request))
        finally:
            self._timer.cancel()
            self._generation.cancel()

    async def _whole(self, request: web.Request) -> web.StreamResponse:
        generation = self._generation
        while not generation.over:
            await self._progress()
        if self.error:
            raise self.error

        def build() -> object:
            return self._responder.whole(generation.completions())

        # Spelling out the logprobs of a batch of prompts can take seconds.
        with_logprobs = generation.choices[0].request.logprobs is not None
        body = json.encode(await asyncio.to_thread(build) if with_logprobs else build())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.content_length = len(body)
        await response.prepare(request)
        await self._write(response, body)
        return response

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        responder, generation = self._responder, self._generation
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        await response.prepare(request)
        while True:
            try:
                data = _encode(responder.chunks(generation.take()))
            except Exception as error:  # a bug must not break the stream's framing
                data = b""
                generation.fail(error)
            if generation.over:
                await self._write(response, data + _encode(responder.last_chunks(self.error)))
                return response
            if data or self._quiet_seconds >= KEEP_ALIVE_SECONDS:
                await self._write(response, data or b": keep-alive\n\n")
            else:
                await self._progress()

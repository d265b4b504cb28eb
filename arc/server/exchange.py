"""Carries one job between the engine and an HTTP client."""

import asyncio
import time

import structlog
from aiohttp import web
from msgspec import json

from arc.engine.client import EngineClient
from arc.frontend.generation import Job
from arc.server.metrics import Metrics, Timing
from arc.server.openai.errors import ApiError
from arc.types.errors import RequestError
from arc.types.request import Output

KEEP_ALIVE_SECONDS = 5.0
_WRITE_BYTES = 1 << 16
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Exchange:
    """Outputs are absorbed as they arrive and encoded only when the client can take more. So a slow client
    delays nobody, and costs no more memory than its answer."""

    def __init__(
        self, job: Job, engine: EngineClient, metrics: Metrics, arrived: float, client_timeout: float
    ) -> None:
        self.error: ApiError | None = None
        self._job = job
        self._engine = engine
        self._metrics = metrics
        self._timings = {request.id: Timing(arrived) for request in job.requests}
        self._client_timeout = client_timeout
        self._tick_seconds = min(KEEP_ALIVE_SECONDS, client_timeout) / 2
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._writing = False
        self._quiet_seconds = 0.0  # since a write last began or ended

    def on_output(self, output: Output) -> None:
        job = self._job
        try:
            if job.absorb(output):
                self._engine.cancel([output.id])
            self._metrics.observe(self._timings[output.id], job.choices[output.id], output, time.monotonic())
        except RequestError as error:
            self._fail(ApiError.refusing(error))
        except Exception:
            self._fail_alone()
        if job.stream or job.done:
            self._wake()

    def on_failure(self, message: str) -> None:
        self._fail(ApiError(500, message, "engine_failure"))

    def _fail_alone(self) -> None:
        """A bug, perhaps in a plugin's parser, must not end other requests or break a stream's framing."""
        structlog.get_logger().exception("an answer could not be read", id=self._job.id)
        self._fail(ApiError(500, "the answer could not be read; see the server's log"))

    def _fail(self, error: ApiError) -> None:
        self.error = error
        self._engine.cancel(self._job.choices)
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _news(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        return self._waiter

    def _tick(self, request: web.Request) -> None:
        """One slow timer, since a timeout on each token would cost more than the token."""
        self._timer = self._loop.call_later(self._tick_seconds, self._tick, request)
        self._quiet_seconds += self._tick_seconds
        if not self._writing:
            self._wake()
        elif self._quiet_seconds > self._client_timeout and request.transport is not None:
            structlog.get_logger().warning("dropped a client that stopped reading", id=self._job.id)
            request.transport.abort()

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        self._writing = True
        for start in range(0, len(data), _WRITE_BYTES):
            self._quiet_seconds = 0.0
            await response.write(data[start : start + _WRITE_BYTES])
        self._writing, self._quiet_seconds = False, 0.0

    async def run(self, request: web.Request) -> web.StreamResponse:
        """aiohttp cancels this when the client hangs up."""
        self._timer = self._loop.call_later(self._tick_seconds, self._tick, request)
        try:
            self._engine.submit(self._job.requests, self)
            return await (self._stream(request) if self._job.stream else self._answer(request))
        finally:
            self._timer.cancel()
            self._engine.cancel(self._job.choices)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        job = self._job
        while not (job.done or self.error):
            await self._news()
        if self.error:
            raise self.error
        # Spelling out the logprobs of a batch of prompts can take seconds.
        with_logprobs = job.requests[0].logprobs is not None
        body = json.encode(await asyncio.to_thread(job.response) if with_logprobs else job.response())
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.content_length = len(body)
        await response.prepare(request)
        await self._write(response, body)
        return response

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        job = self._job
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        await response.prepare(request)
        while True:
            try:
                events = b"".join([b"data: %b\n\n" % json.encode(chunk) for chunk in job.chunks()])
            except Exception:
                events = b""
                self._fail_alone()
            if job.done or self.error:
                error = b"data: %b\n\n" % json.encode(self.error.body) if self.error else b""
                await self._write(response, events + error + b"data: [DONE]\n\n")
                return response
            if events or self._quiet_seconds >= KEEP_ALIVE_SECONDS:
                await self._write(response, events or b": keep-alive\n\n")
            else:
                await self._news()

"""Writes one reply, and drops a client that stops reading it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import structlog
from aiohttp import web

KEEP_ALIVE_SECONDS = 5.0
_WRITE_BYTES = 1 << 16
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Writer:
    def __init__(self, request: web.Request, client_timeout: float) -> None:
        self._request = request
        self._client_timeout = client_timeout
        self._tick_seconds = min(KEEP_ALIVE_SECONDS, client_timeout) / 2
        self._response = web.StreamResponse()
        self._writing = False
        self._quiet_seconds = 0.0  # since a write last began or ended

    @property
    def needs_keep_alive(self) -> bool:
        return self._quiet_seconds >= KEEP_ALIVE_SECONDS

    async def send_json(self, body: bytes) -> web.StreamResponse:
        self._response.content_length = len(body)
        async with self.stream({"Content-Type": "application/json"}) as response:
            await self.write(body)
        return response

    @asynccontextmanager
    async def stream(
        self, headers: dict[str, str] = _STREAM_HEADERS, on_quiet: Callable[[], None] = lambda: None
    ) -> AsyncIterator[web.StreamResponse]:
        """Sends the header. Within it, `on_quiet` is called now and then while nothing is being written."""
        self._response.headers.update(headers)
        self._schedule_tick(on_quiet)
        try:
            await self._response.prepare(self._request)
            yield self._response
        finally:
            self._timer.cancel()

    async def write(self, data: bytes) -> None:
        self._writing = True
        for start in range(0, len(data), _WRITE_BYTES):
            self._quiet_seconds = 0.0
            await self._response.write(data[start : start + _WRITE_BYTES])
        self._writing, self._quiet_seconds = False, 0.0

    def _schedule_tick(self, on_quiet: Callable[[], None]) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick, on_quiet)

    def _tick(self, on_quiet: Callable[[], None]) -> None:
        """Wakes a quiet stream, or drops a stuck client. A timeout for each token would cost too much."""
        self._schedule_tick(on_quiet)
        self._quiet_seconds += self._tick_seconds
        if not self._writing:
            on_quiet()
        elif self._quiet_seconds > self._client_timeout and self._request.transport is not None:
            structlog.get_logger().warning("dropped a client that stopped reading", path=self._request.path)
            self._request.transport.abort()

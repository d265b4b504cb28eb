"""Bounds the sockets that have no request in progress, and so no claim on memory."""

import asyncio
import resource
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

_SOCKET_BYTES = 16 << 10
_MAX_AHEAD_BYTES = 2 << 20  # more than aiohttp lets a header be
_SETTLE_SECONDS = 0.1  # by when a request has begun, if the bytes that came held all of its header


class Connections:
    """Accepts sockets. When the idle ones hold too much, it closes those that have been idle longest."""

    def __init__(self, server: web.Server, allowance: int, timeout: float) -> None:
        self.server = server
        self.timeout = timeout
        self._allowance = allowance
        # Half of the process's descriptors are left for sockets that are in use.
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._socket_bytes = max(_SOCKET_BYTES, 2 * allowance // descriptors)
        self._idle: dict[Connection, int] = {}  # with the bytes that each holds, the oldest first
        self._held = 0

    def accept(self) -> "Connection":
        return Connection(self)

    def note_idle(self, connection: "Connection", received: int) -> None:
        size = self._socket_bytes + received
        self._held += size - self._idle.get(connection, 0)
        self._idle[connection] = size
        while self._held > self._allowance:
            oldest = next(iter(self._idle))
            self.forget(oldest)
            oldest.abort()

    def forget(self, connection: "Connection") -> None:
        self._held -= self._idle.pop(connection, 0)


class Connection(web.RequestHandler):
    """One client's socket."""

    def __init__(self, connections: Connections) -> None:
        super().__init__(
            connections.server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=connections.timeout,  # it runs until a request's header is complete
            auto_decompress=False,  # aiohttp would inflate even a refused body, on the event loop
        )
        self._connections = connections
        # Of the latest request. The rest of a refused one is discarded.
        self._body: StreamReader | None = None
        self._idle = True
        self._ahead = 0  # bytes received for requests that have not begun
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, request: web.Request) -> None:
        self._idle, self._body, self._ahead = False, request.content, 0
        self._connections.forget(self)

    def end(self) -> None:
        self._idle = True
        self._weigh()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.abort = cast(asyncio.Transport, transport).abort
        self._weigh()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._body is None or self._body.is_eof():
            self._ahead += len(data)
            if self._ahead > _SOCKET_BYTES and self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._weigh)
        super().data_received(data)

    def _weigh(self) -> None:
        self._timer = None
        if self._ahead > _MAX_AHEAD_BYTES:
            self.abort()
        elif self._idle and self.connected:
            self._connections.note_idle(self, self._ahead)


@web.middleware
async def mark_in_use(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not isinstance(connection := request.protocol, Connection):  # served by aiohttp's own sockets
        return await handler(request)
    connection.begin(request)
    try:
        return await handler(request)
    finally:
        connection.end()

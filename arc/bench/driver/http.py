"""Driving a server through its public API."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from arc.bench.driver.guards import Void
from arc.bench.driver.target import Flight, clock
from arc.engine.status import Status
from arc.frontend.frontend import SAMPLING_DEFAULTS
from arc.system.messages import construct

POLL_SECONDS = 0.002  # between two looks at the flights; tokens are stamped as they arrive, not then
READ_BYTES = 1 << 15


class _Choice(Struct, gc=False):
    index: int = 0
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] = []
    error: Any = None


class HttpClient(ABC):
    """What driving any server takes. Every method runs the event loop, so streams are read all the time."""

    in_process = False

    def __init__(self, url: str, *, vocab_size: int, api_key: str | None, patience: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.vocab_size, self.patience = vocab_size, patience
        self.loop = asyncio.new_event_loop()
        self._wait = self.loop.run_until_complete
        self.streams: set[asyncio.Task[None]] = set()
        self.finished: list[Flight] = []
        self.session = self._wait(self._connect({"Authorization": f"Bearer {api_key}"} if api_key else {}))

    async def _connect(self, headers: dict[str, str]) -> aiohttp.ClientSession:
        # A connection is never reused: the server may close an idle one just as a request sets out.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())

    async def _get(self, path: str) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(self.patience)
        try:
            async with self.session.get(self.url + path, timeout=timeout, allow_redirects=False) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise Void("engine", f"no answer from {self.url}{path}: {error or 'timed out'}") from None

    def get(self, path: str) -> tuple[int, bytes]:
        return self._wait(self._get(path))

    def post(self, body: dict[str, Any], flights: list[Flight]) -> None:
        """Starts a streamed completion, whose choices are these flights."""
        stream = self.loop.create_task(self._stream(body, flights))
        self.streams.add(stream)
        stream.add_done_callback(self.streams.discard)

    @abstractmethod
    async def read(self, response: aiohttp.ClientResponse, flights: list[Flight]) -> None:
        """Gives the flights their tokens, and adds each to `finished` as it ends."""

    def poll(self) -> list[Flight]:
        self._wait(asyncio.sleep(POLL_SECONDS))
        finished, self.finished = self.finished, []
        return finished

    def cancel_all(self) -> None:
        for stream in self.streams:
            stream.cancel()
        if self.streams:
            self._wait(asyncio.wait(list(self.streams)))  # a copy, since each leaves the set as it ends
        self.finished = []

    def close(self) -> None:
        self.cancel_all()
        self._wait(self.session.close())
        self.loop.close()

    async def _stream(self, body: dict[str, Any], flights: list[Flight]) -> None:
        try:
            async with self.session.post(
                f"{self.url}/v1/completions",
                data=msgspec.json.encode(body),
                headers={"Content-Type": "application/json"},
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
                await self.read(response, flights)
            problem = "its stream ended early"
        except (aiohttp.ClientError, ValueError, IndexError) as error:
            problem = str(error) or type(error).__name__
        for flight in flights:
            if not flight.finished:
                flight.finished, flight.error = True, problem
                self.finished.append(flight)


class HttpTarget(HttpClient):
    """An Arc server as a `Target`."""

    separate_clients = False

    def healthy(self) -> bool:
        try:
            return self.get("/health")[0] == 200
        except Void:
            return False

    def is_foreign(self) -> bool:
        return self.get("/v1/arc/status")[0] in (404, 405)

    def status(self) -> Status:
        code, body = self.get("/v1/arc/status")
        if code != 200:
            hint = "; give --api-key" if code == 401 else ""
            raise Void("counters" if code == 404 else "engine", f"/v1/arc/status answered {code}{hint}")
        try:
            return msgspec.json.decode(body, type=Status, dec_hook=construct)
        except msgspec.DecodeError as error:
            raise Void("counters", f"/v1/arc/status is not an Arc's: {error}") from None

    def submit(self, flights: list[Flight]) -> None:
        together = flights[0].request.cohort is not None and not self.separate_clients
        groups: dict[str, list[Flight]] = {}  # one request has one model
        for flight in flights:
            groups.setdefault(flight.request.adapter if together else flight.request.id, []).append(flight)
        for group in groups.values():
            request = group[0].request
            body = {
                "model": request.adapter or "default",
                "prompt": [flight.request.prompt for flight in group] if together else request.prompt,
                "max_tokens": request.max_tokens,
                "stream": True,
                "ignore_eos": True,
                "return_token_ids": True,
                "start_together": together,
                "cache_salt": request.cache_salt,
                # Each is spelled out, since the server would fill a gap from the model's own defaults.
                **{name: getattr(request.sampling, name) for name in (*SAMPLING_DEFAULTS, "seed")},
            }
            self.post(body, group)

    async def read(self, response: aiohttp.ClientResponse, flights: list[Flight]) -> None:
        async for chunk, now in stream_events(response, _Chunk):
            for choice in chunk.choices:
                flight = flights[choice.index]
                flight.receive(choice.token_ids or [], now)
                if choice.finish_reason:
                    flight.finished = True
                    self.finished.append(flight)


async def stream_events(
    response: aiohttp.ClientResponse, kind: type[Any]
) -> AsyncIterator[tuple[Any, float]]:
    """Each event's JSON, with the time at which it arrived. Raises ValueError for one that has an `error`."""
    if response.connection and response.connection.transport:
        # asyncio allocates this much for each read. Its default of 256 kB is slow for a single token.
        response.connection.transport.max_size = READ_BYTES  # type: ignore[attr-defined]
    rest, decoder = b"", msgspec.json.Decoder(kind)
    while data := await response.content.readany():
        now = clock()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):  # not a keep-alive, or the end
                chunk = decoder.decode(line.removeprefix(b"data:"))
                if chunk.error:
                    raise ValueError(chunk.error)
                yield chunk, now

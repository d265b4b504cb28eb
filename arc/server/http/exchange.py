"""Carries one generation between the engine and an HTTP client."""

import asyncio
import time

import structlog
from aiohttp import web
from msgspec import json

from arc.engine.client import EngineClient
from arc.frontend.choice import Choice
from arc.frontend.generation import EngineError, Generation
from arc.server.http.memory import Claim, reply_token_bytes, starting_bytes
from arc.server.http.writer import Writer
from arc.server.metrics import Metrics, Timing
from arc.server.protocol import ApiError, Responder, ServerEvent
from arc.types.errors import RequestError

_LARGE_REPLY_BYTES = 1 << 20  # in memory


def _encode(events: list[ServerEvent]) -> bytes:
    lines = []
    for event in events:
        if event.name:
            lines.append(b"event: %b\n" % event.name.encode())
        lines.append(b"data: %b\n\n" % json.encode(event.data))
    return b"".join(lines)


class Places:
    """Counts the sequences that are being prepared, waiting or running."""

    taken = 0


class Exchange:
    """Sends one reply. Outputs are absorbed as they arrive and encoded only when the client can take more,
    so a slow client delays nobody, and costs no more memory than its claim allows."""

    def __init__(
        self,
        responder: Responder,
        generation: Generation,
        metrics: Metrics,
        arrived: float,
        claim: Claim,
        places: Places,
    ) -> None:
        self.error: ApiError | None = None
        self._responder = responder
        self._generation = generation
        self._metrics = metrics
        self._timings = {choice: Timing(arrived) for choice in generation.choices}
        self._claim, self._places = claim, places
        self._held_places = 0
        self._token_bytes = reply_token_bytes(generation.choices[0].request)
        self._unsent_bytes = 0  # claimed for tokens that have not been taken
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def _on_progress(self, choice: Choice | None) -> None:
        error = self._generation.error
        if choice is not None:
            self._account_for(choice)
        elif isinstance(error, ApiError):
            self.error = error
        elif isinstance(error, RequestError):
            self.error = ApiError.refusing(error)
        elif isinstance(error, EngineError):
            self.error = ApiError(500, str(error), "engine_failure")
        else:
            structlog.get_logger().error("an answer could not be read", id=self._responder.id, exc_info=error)
            self.error = ApiError(500, "the answer could not be read; see the server's log")
        if error is not None:
            self._hold_places(0)
        if self._responder.stream or self._generation.over:
            self._wake()

    def _account_for(self, choice: Choice) -> None:
        timing = self._timings[choice]
        size = (choice.generated - timing.tokens) * self._token_bytes
        self._metrics.observe(timing, choice, time.monotonic())
        if choice.finish_reason:
            self._hold_places(self._held_places - 1)
        self._unsent_bytes += size
        try:
            self._claim.add(size)
        except ApiError as error:
            self._generation.fail(error)

    def _hold_places(self, count: int) -> None:
        self._places.taken += count - self._held_places
        self._held_places = count

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _progress(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        return self._waiter

    async def run(self, writer: Writer, engine: EngineClient) -> web.StreamResponse:
        """Runs the generation and sends its reply. aiohttp cancels this when the client hangs up."""
        self._claim.add(starting_bytes(self._generation))
        self._hold_places(len(self._generation.choices))
        try:
            self._generation.start(engine, self._on_progress)
            return await (self._stream(writer) if self._responder.stream else self._whole(writer))
        finally:
            self._hold_places(0)
            self._generation.cancel()
            del self._generation  # it refers to this object, and the cycle would outlast the claim

    async def _whole(self, writer: Writer) -> web.StreamResponse:
        generation = self._generation
        while not generation.over:
            await self._progress()
        if self.error:
            raise self.error

        def build() -> bytes:
            return json.encode(self._responder.whole(generation.completions()))

        # Spelling out a batch of prompts, or their logprobs, can take seconds.
        large = self._claim.granted > _LARGE_REPLY_BYTES
        return await writer.send_json(await asyncio.to_thread(build) if large else build())

    async def _stream(self, writer: Writer) -> web.StreamResponse:
        responder, generation = self._responder, self._generation
        keep_alive = _encode([responder.keep_alive]) if responder.keep_alive else b": keep-alive\n\n"
        async with writer.stream(on_quiet=self._wake) as response:
            while True:
                taken, self._unsent_bytes = self._unsent_bytes, 0
                try:
                    data = _encode(responder.chunks(generation.take()))
                except Exception as error:  # a bug must not break the stream's framing
                    data = b""
                    generation.fail(error)
                if generation.over:
                    await writer.write(data + _encode(responder.last_chunks(self.error)))
                    return response
                if data or writer.needs_keep_alive:
                    await writer.write(data or keep_alive)
                else:
                    await self._progress()
                self._claim.remove(taken)

"""Starts the engine's process and talks to it from an asyncio loop. Nothing here imports torch."""

import asyncio
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec

from arc.chat.tokenizer import Tokenizer
from arc.config.resolve import EngineConfig
from arc.engine.process import (
    HEARTBEAT_SECONDS,
    Cancel,
    Failed,
    Ready,
    Start,
    Stepped,
    Stop,
    Submit,
    UseTokenizer,
)
from arc.engine.status import Status
from arc.system.messages import Unframer, decode, frame, spawn
from arc.types.errors import ArcError, UsageError
from arc.types.request import Limits, Output, Request

ENGINE_COMMAND = (sys.executable, "-m", "arc.engine.process")
STOP_SECONDS = 10


class Listener(Protocol):
    def on_output(self, output: Output) -> None: ...

    def on_failure(self, message: str) -> None: ...


class EngineClient(asyncio.Protocol):
    def __init__(self, stall_seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Limits] = self._loop.create_future()
        self.failure: asyncio.Future[ArcError] = self._loop.create_future()
        self._stall_seconds = stall_seconds
        self._silent_seconds = 0.0
        self._listeners: dict[str, Listener] = {}
        self._unframer = Unframer(Ready | Stepped | Failed)
        self._status = msgspec.Raw()

    async def start(self, config: EngineConfig, json_logs: bool) -> None:
        """Starts the process. After `use_tokenizer`, either `ready` or `failure` resolves.

        Call it from the main thread, since the process dies with the thread that started it.
        """
        self._process, ours = spawn(ENGINE_COMMAND)
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=ours)
        self._transport.write(frame(Start(config, json_logs)))
        self._watch()

    def use_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if tokenizer and tokenizer.guidance:
            self._transport.write(frame(UseTokenizer(tokenizer.source, tokenizer.guidance.vocab_size)))
        else:
            self._transport.write(frame(UseTokenizer(None, 0)))

    def close(self) -> None:
        """Ends the process, and returns when it is gone, and its GPU memory with it."""
        if self.advancing and self.status().tp > 1:
            self._transport.write(frame(Stop()))
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
        self._fail(ArcError("the server is shutting down"))
        self._transport.abort()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)

    @property
    def advancing(self) -> bool:
        """Whether steps are finishing. It turns false well before a stall, for a load balancer's sake."""
        fresh = self._silent_seconds <= max(self._stall_seconds / 4, 4 * HEARTBEAT_SECONDS)
        return fresh and self.ready.done() and not self.failure.done()

    def status(self) -> Status:
        """The status as of the last outputs delivered."""
        return decode(self._status, Status)

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        if self.failure.done():
            listener.on_failure(str(self.failure.result()))
            return
        self._transport.write(frame(Submit.pack(requests)))
        self._listeners.update((request.id, listener) for request in requests)

    def cancel(self, request_ids: Iterable[str]) -> None:
        """Cancels those that have not finished. Their listener hears no more."""
        if live := [request_id for request_id in request_ids if self._listeners.pop(request_id, None)]:
            self._transport.write(frame(Cancel(live)))

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0.0
        listeners = self._listeners
        for message in self._unframer.feed(data):
            if isinstance(message, Failed):
                self._fail((UsageError if message.usage else ArcError)(message.message))
                return
            self._status = message.status
            if isinstance(message, Ready):
                self.ready.set_result(message.limits)
                continue
            for output in message.outputs:
                if listener := listeners.get(output.id):
                    if output.finish_reason:
                        del listeners[output.id]
                    listener.on_output(output)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.failure.done():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self._fail(self._death())

    def _death(self) -> ArcError:
        status = self._process.returncode
        if status is not None and status < 0:
            hint = ", perhaps for lack of memory" if status == -9 else ""
            return ArcError(f"the engine's process was killed by signal {-status}{hint}")
        return ArcError(f"the engine's process ended with status {status}")

    def _watch(self) -> None:
        # Silence is counted in ticks, so a pause of this process is not blamed on the engine.
        if self.ready.done():
            self._silent_seconds += HEARTBEAT_SECONDS
        if self._silent_seconds > self._stall_seconds:
            self._fail(
                ArcError(f"the engine has not advanced for {self._stall_seconds:g} s (--stall-timeout)")
            )
        if not self.failure.done():
            self._loop.call_later(HEARTBEAT_SECONDS, self._watch)

    def _fail(self, error: ArcError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
        listeners = set(self._listeners.values())
        self._listeners.clear()
        for listener in listeners:
            listener.on_failure(str(error))

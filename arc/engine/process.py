"""The step loop's own process, and the messages that it exchanges with `arc.engine.client`.

Each message is MessagePack behind a 4-byte length. The process has no thread for its socket and never
waits on it while there is work, so a slow server cannot delay a step.
"""

import os
import select
import socket
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
import structlog
from msgspec import Raw, Struct

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.system.logs import configure_logging
from arc.system.signals import end_with_parent, leave_signals_to_the_server
from arc.types.errors import ArcError, RequestError, UsageError
from arc.types.request import Limits, Output, Request

if TYPE_CHECKING:
    from arc.engine.engine import Engine

HEARTBEAT_SECONDS = 0.25


class Start(Struct, tag=True):
    options: EngineOptions
    json_logs: bool


class Submit(Struct, tag=True):
    """These requests reach the engine between the same two steps."""

    requests: list[Request]


class Cancel(Struct, tag=True):
    ids: list[str]


class Stop(Struct, tag=True):
    """Asks for an orderly end, so that the other ranks do not take it for a death."""


class Ready(Struct, tag=True):
    limits: Limits
    status: Raw


class Stepped(Struct, tag=True):
    """Sent for each step that advanced, and as a heartbeat while idle. So silence means a stall."""

    outputs: list[Output]
    status: Raw  # a `Status` on the same fence as the outputs, decoded only when someone asks


class Failed(Struct, tag=True):
    message: str
    usage: bool  # the options were at fault


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


class Unframer:
    """Cuts a byte stream into messages."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "little")):
            messages.append(self._decoder.decode(self._buffer[4:end]))
            del self._buffer[:end]
        return messages


class _Link:
    """The engine's end of the socket. It ends the process once the server has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._poll = select.poll()
        self._poll.register(connection)
        self._unframer = Unframer(Start | Submit | Cancel | Stop)
        self._unsent = bytearray()  # at most what the admitted requests can generate

    @property
    def behind(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Struct) -> None:
        self._unsent += frame(message)
        self._flush()

    def _flush(self) -> None:
        with suppress(BlockingIOError, ConnectionError):  # `receive` will see a closed socket
            del self._unsent[: self._socket.send(self._unsent)]

    def receive(self, seconds: float) -> list[Any]:
        self._poll.modify(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        if not self._poll.poll(seconds * 1000):
            return []
        if self._unsent:
            self._flush()
        messages = []
        try:
            while data := self._socket.recv(1 << 16):
                messages += self._unframer.feed(data)
        except BlockingIOError:
            return messages
        except ConnectionError:
            pass
        os._exit(0)


def _step_for_ever(engine: "Engine", link: _Link) -> None:
    steps, wait, fruitless = 0, 0.0, 0
    while True:
        outputs = []
        for message in link.receive(wait):
            outputs += _obey(engine, message)
        if not engine.idle:
            outputs += engine.step()
        status = engine.status()
        advanced = bool(outputs) or status.counters.steps != steps
        steps = status.counters.steps
        if advanced or (status.idle and not link.behind):
            link.send(Stepped(outputs, Raw(msgspec.msgpack.encode(status))))
        # One fruitless step only launched work. After more, the engine is waiting for another thread.
        fruitless = 0 if advanced or status.idle else fruitless + 1
        wait = HEARTBEAT_SECONDS if status.idle else 0.001 if fruitless > 1 else 0.0


def _obey(engine: "Engine", message: Submit | Cancel | Stop) -> list[Output]:
    """Returns an error for each request that the engine refuses."""
    refusals = []
    if isinstance(message, Stop):
        engine.close()
        os._exit(0)
    elif isinstance(message, Cancel):
        for request_id in message.ids:
            engine.cancel(request_id)
    else:
        for request in message.requests:
            try:
                engine.submit(request)
            except RequestError as error:
                refusals.append(Output(id=request.id, finish_reason="error", error=str(error)))
    return refusals


def _serve(link: _Link) -> None:
    while not (messages := link.receive(HEARTBEAT_SECONDS)):
        pass
    start: Start = messages[0]
    configure_logging(json=start.json_logs)
    try:
        from arc.engine.engine import Engine

        engine = Engine(resolve(start.options))
        link.send(Ready(engine.limits, Raw(msgspec.msgpack.encode(engine.status()))))
        _step_for_ever(engine, link)
    except ArcError as error:
        link.send(Failed(str(error), isinstance(error, UsageError)))
    except Exception as error:
        structlog.get_logger().exception("the engine failed")
        link.send(Failed(f"the engine failed: {type(error).__name__}: {error}", False))
    while link.behind:
        link.receive(HEARTBEAT_SECONDS)


def main() -> None:
    leave_signals_to_the_server()
    end_with_parent()
    threading.stack_size(THREAD_STACK_BYTES)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    _serve(_Link(connection))
    os._exit(1)  # no clean-up, which a broken GPU context can hang


if __name__ == "__main__":
    main()

"""Messages between Arc's processes: MessagePack behind a 4-byte length, never a pickle."""

import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

HEADER_BYTES = 4
STDERR = 2


def _encode_other(value: object) -> Any:
    if not isinstance(value, Path):
        raise NotImplementedError(f"a message cannot hold {type(value).__name__}")
    return str(value)


def construct(kind: type, value: Any) -> Any:
    """A `dec_hook` for the types that msgspec lacks and that take their plain form, such as `Path`."""
    return kind(value)


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_other)


def decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=construct)


def frame(message: object) -> bytes:
    body = encode(message)
    return len(body).to_bytes(HEADER_BYTES, "little") + body


def frame_length(start: bytes | bytearray) -> int:
    """The length of the frame that starts so, its header included."""
    return HEADER_BYTES + int.from_bytes(start[:HEADER_BYTES], "little")


class Unframer:
    """Cuts a byte stream into messages of the given kinds."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds, dec_hook=construct)
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> list[Any]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= (end := frame_length(self._buffer)):
            messages.append(self._decoder.decode(self._buffer[HEADER_BYTES:end]))
            del self._buffer[:end]
        return messages


def spawn(
    command: Sequence[str], environ: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Starts a child, which reaches the returned socket through `Link.to_parent`."""
    ours, theirs = socket.socketpair()
    with theirs:
        arguments, shared = [*command, str(theirs.fileno())], [theirs.fileno()]
        # Our stdout is for results alone.
        child = subprocess.Popen(
            arguments, env=environ, pass_fds=shared, stdin=subprocess.DEVNULL, stdout=STDERR
        )
    return child, ours


class Link:
    """One end of a socket, which receives the given kinds of message. Sending never waits."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        connection.setblocking(False)
        connection.set_inheritable(False)
        self.socket, self._unframer, self._poll = connection, Unframer(kinds), select.poll()
        self._poll.register(connection)
        self.unsent = bytearray()

    @classmethod
    def to_parent(cls, kinds: Any) -> "Link":
        return cls(socket.socket(fileno=int(sys.argv[1])), kinds)

    def send(self, message: object) -> None:
        self.unsent += frame(message)
        self._flush()

    def _flush(self) -> None:
        with suppress(BlockingIOError, ConnectionError):  # `receive` will see a closed socket
            del self.unsent[: self.socket.send(self.unsent)]

    def receive(self, seconds: float) -> list[Any]:
        """The messages that have come, after waiting at most so long. Raises `EOFError` after the last."""
        self._poll.modify(self.socket, select.POLLIN | (select.POLLOUT if self.unsent else 0))
        if not self._poll.poll(seconds * 1000):
            return []
        if self.unsent:
            self._flush()
        messages = []
        try:
            while data := self.socket.recv(1 << 16):
                messages += self._unframer.feed(data)
        except BlockingIOError:
            return messages
        except ConnectionError:
            pass
        if not messages:
            raise EOFError("the other process has gone")
        return messages

"""What a reply's parser reads from and writes to.

A parser is a generator that reads like one for complete text: each `yield from reader....` waits until
enough text has come to decide. So its result cannot depend on how the text was cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from msgspec import Struct

from arc.chat.text import find_first, settled_length

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet consumed
        self.ended = False

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def at(self, marker: str) -> Parse[bool]:
        """Whether the marker comes next. Consumes nothing."""
        while len(self.text) < len(marker) and marker.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(marker)

    def accept(self, marker: str) -> Parse[bool]:
        """Consumes the marker if it comes next."""
        found = yield from self.at(marker)
        if found:
            self.take(len(marker))
        return found

    def space(self) -> Parse[str]:
        """Consumes white space, and returns it."""
        while not self.text.strip() and not self.ended:
            yield
        return self.take(len(self.text) - len(self.text.lstrip()))

    def until(self, markers: Sequence[str], emit: Emit, trim: bool = False) -> Parse[str | None]:
        """Emits the text up to a marker, which is consumed and returned; None if the text ends first.

        With `trim`, white space just before the marker is dropped.
        """
        while not (found := find_first(self.text, markers)):
            if self.ended:
                emit(self.take(len(self.text)))
                return None
            settled = self.text[: settled_length(self.text, markers)]
            emit(self.take(len(settled.rstrip() if trim else settled)))
            yield
        before = self.take(found[0])
        emit(before.rstrip() if trim else before)
        return self.take(len(found[1]))

    def rest(self, emit: Emit) -> Parse[None]:
        while True:
            emit(self.text)
            self.text = ""
            if self.ended:
                return
            yield


class CallDelta(Struct):
    index: int
    name: str | None  # only in a call's first delta
    arguments: str = ""


class Reply:
    """What has been parsed and not yet sent."""

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[CallDelta] = []
        self.call_count = 0

    def open_call(self, name: str) -> None:
        self.calls.append(CallDelta(self.call_count, name))
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        """Extends the JSON text of the open call's arguments."""
        if self.calls:
            self.calls[-1].arguments += text
        elif text:
            self.calls.append(CallDelta(self.call_count - 1, None, text))

    def take(self) -> tuple[str, str, list[CallDelta]]:
        taken = "".join(self.reasoning), "".join(self.content), self.calls
        # Cleared in place, since a waiting parser holds their `append`.
        self.reasoning.clear()
        self.content.clear()
        self.calls = []
        return taken

"""What a reply's parser reads from and writes to.

A parser is a generator that reads like one for complete text: each `yield from reader....` waits until
enough text has come to decide. So its result cannot depend on how the text was cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from msgspec import Struct

from arc.chat.text import emittable_length, find_first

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
            emittable = self.text[: emittable_length(self.text, markers)]
            emit(self.take(len(emittable.rstrip() if trim else emittable)))
            yield
        start, marker = found
        before = self.take(start)
        emit(before.rstrip() if trim else before)
        return self.take(len(marker))

    def rest(self, emit: Emit) -> Parse[None]:
        while True:
            emit(self.text)
            self.text = ""
            if self.ended:
                return
            yield


class Reasoning(Struct):
    text: str


class Text(Struct):
    text: str


class CallStart(Struct):
    index: int
    name: str


class CallArguments(Struct):
    index: int
    text: str  # a fragment of JSON


Delta = Reasoning | Text | CallStart | CallArguments


class Reply:
    """What has been parsed and not yet taken. Parsers append text to `reasoning` and `content`."""

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.call_count = 0
        self._deltas: list[Delta] = []

    def open_call(self, name: str) -> None:
        self._flush_text()
        self._deltas.append(CallStart(self.call_count, name))
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        """Extends the JSON text of the open call's arguments."""
        if text:
            self._flush_text()
            self._deltas.append(CallArguments(self.call_count - 1, text))

    def take(self) -> list[Delta]:
        """Removes and returns the deltas, in the order that the model wrote them."""
        self._flush_text()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _flush_text(self) -> None:
        for kind, fragments in ((Reasoning, self.reasoning), (Text, self.content)):
            if text := "".join(fragments):
                self._deltas.append(kind(text))
            fragments.clear()  # in place, since a waiting parser holds its `append`

"""What a reply's parser reads from and writes to.

A parser is a generator that reads like one for complete text: each `yield from reader....` waits until
enough text has come to decide. So its result cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from msgspec import Struct

from arc.chat.text import emittable_length, find_first

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], object]


_SPACE = re.compile(r"\s*")


class Trimmer:
    """Passes text on, but holds back the white space at its end."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._space: list[str] = []

    def __call__(self, text: str) -> None:
        if words := text.rstrip():
            self.flush()
            self._emit(words)
        self._space.append(text[len(words) :])

    def flush(self) -> None:
        self._emit("".join(self._space))
        self._space.clear()


class Reader:
    """A parser that waits leaves less than a marker in `text`, so the work is linear in a reply's length."""

    def __init__(self) -> None:
        self.text = ""  # arrived and not yet consumed
        self.ended = False
        self.cut_short = False  # a limit or a stop string ended the text, and not the model
        self.consumed: list[str] | None = None  # while a list, it collects each character consumed

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        if self.consumed is not None:
            self.consumed += taken
        return taken

    def unread(self, text: str) -> None:
        """Puts back the text that was consumed last."""
        self.text = text + self.text
        if self.consumed is not None:
            del self.consumed[len(self.consumed) - len(text) :]

    def peek(self, length: int = 1) -> Parse[str]:
        """The next characters, or fewer if the text ends. Consumes nothing."""
        while len(self.text) < length and not self.ended:
            yield
        return self.text[:length]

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

    def span(self, characters: re.Pattern[str], emit: Emit | None = None) -> Parse[str]:
        """Consumes a run of characters, given as a pattern like `[a-z]*`. Emits it, or else returns it."""
        parts: list[str] = []
        while True:
            run = characters.match(self.text)
            (emit or parts.append)(self.take(run.end() if run else 0))
            if self.text or self.ended:
                return "".join(parts)
            yield

    def space(self) -> Parse[str]:
        """Consumes white space, and returns it."""
        return self.span(_SPACE)

    def until(self, markers: Sequence[str], emit: Emit, trim: bool = False) -> Parse[str | None]:
        """Emits the text up to a marker, which is consumed and returned; None if the text ends first.

        With `trim`, white space just before the marker is dropped.
        """
        trimmer = Trimmer(emit)
        write = trimmer if trim else emit
        while not (found := find_first(self.text, markers)):
            if self.ended:
                write(self.take(len(self.text)))
                trimmer.flush()
                return None
            write(self.take(emittable_length(self.text, markers)))
            yield
        start, marker = found
        write(self.take(start))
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
        self.malformed = False  # a call's arguments were left unfinished, or are no JSON
        self._arguments: list[str] = []
        self._deltas: list[Delta] = []

    def open_call(self, name: str) -> None:
        self._flush()
        self._deltas.append(CallStart(self.call_count, name))
        self.call_count += 1

    def add_arguments(self, text: str) -> None:
        """Extends the JSON text of the open call's arguments."""
        if self.reasoning or self.content:
            self._flush()
        self._arguments.append(text)

    def take(self) -> list[Delta]:
        """Removes and returns the deltas, in the order that the model wrote them."""
        self._flush()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _flush(self) -> None:
        if text := "".join(self._arguments):
            self._deltas.append(CallArguments(self.call_count - 1, text))
        self._arguments.clear()
        for kind, fragments in ((Reasoning, self.reasoning), (Text, self.content)):
            if text := "".join(fragments):
                self._deltas.append(kind(text))
            fragments.clear()  # in place, since a waiting parser holds its `append`

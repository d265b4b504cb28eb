"""For protocols whose reply is a list of parts, each of which a stream opens, extends and closes."""

from abc import abstractmethod
from dataclasses import dataclass, field
from io import StringIO
from typing import Any, Literal

from arc.chat.reader import Reasoning
from arc.frontend.events import Call, Completion, Event, Usage, fold
from arc.server.protocol import Responder, ServerEvent


@dataclass
class Part:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # of the tool that is called
    buffer: StringIO = field(default_factory=StringIO)

    @property
    def text(self) -> str:
        """All of it so far. A call's is the JSON of its arguments."""
        return self.buffer.getvalue()


class PartsResponder(Responder):
    """A whole reply goes through the same steps as a stream, so that the two cannot disagree."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.last = Completion()  # the newest events, which at the end say why the reply ended
        self._part: Part | None = None
        self._events: list[ServerEvent] = []

    @abstractmethod
    def open(self, part: Part) -> None: ...

    @abstractmethod
    def extend(self, part: Part, text: str) -> None: ...

    @abstractmethod
    def close(self, part: Part, cut_short: bool) -> None: ...

    @abstractmethod
    def reply(self) -> dict[str, Any]:
        """The body that the closed parts add up to."""

    def send(self, name: str, /, **fields: Any) -> None:
        self._events.append(ServerEvent({"type": name, **fields}, name))

    def take_events(self) -> list[ServerEvent]:
        events, self._events = self._events, []
        return events

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        self.absorb(completions[0])
        return self.reply()

    def chunks(self, events: dict[int, list[Event]]) -> list[ServerEvent]:
        if events:
            self.absorb(fold(events[0]))
        return self.take_events()

    def absorb(self, completion: Completion) -> None:
        self.last, self.usage = completion, completion.usage
        for piece in completion.parts:
            if isinstance(piece, Call):
                part, text = self._current("call", piece.name), piece.arguments
            else:
                part = self._current("reasoning" if isinstance(piece, Reasoning) else "text")
                text = piece.text
            if text:
                part.buffer.write(text)
                self.extend(part, text)
        if completion.finish_reason and self._part:
            self.close(self._part, cut_short=completion.finish_reason == "length")

    def _current(self, kind: Literal["reasoning", "text", "call"], name: str | None = None) -> Part:
        """The open part if it is of this kind. Another kind, or a call's name, opens the next."""
        if self._part and self._part.kind == kind and name is None:
            return self._part
        if self._part:
            self.close(self._part, cut_short=False)
        self._part = Part(kind, self._part.index + 1 if self._part else 0, name or "")
        self.open(self._part)
        return self._part

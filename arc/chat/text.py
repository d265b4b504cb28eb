"""Tokens to text, one token at a time, up to a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """The marker that ends first, and where it starts: the same however the text arrived."""
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if not found:
        return None
    _, start, marker = min(found)
    return start, marker


def emittable_length(text: str, markers: Sequence[str]) -> int:
    """How much of the text cannot be the beginning of a marker."""
    length = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= at < length and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        if 0 <= at < length:
            length = at
    return length


class TextStream:
    """Detokenises incrementally. Holds back an unfinished character, and what may become a stop string."""

    def __init__(self, pieces: Sequence[bytes], stops: Sequence[str] = ()) -> None:
        self._pieces = pieces
        self._stops = stops
        self._bytes = b""
        self._held = ""
        self.length = 0  # characters decoded so far, held ones included
        self.stopped = False

    def push(self, token: int, may_stop: bool = True) -> str:
        """Adds a token, and returns the text that need no longer be held back."""
        data = self._bytes + self._pieces[token]
        text, used = utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        self.length += len(text)
        if not self._stops:
            return text
        text = self._held + text
        if may_stop and (found := find_first(text, self._stops)):
            self.stopped = True
            self._bytes, self._held = b"", ""
            return text[: found[0]]
        emittable = emittable_length(text, self._stops)
        self._held = text[emittable:]
        return text[:emittable]

    def flush(self) -> str:
        """Ends the stream. Returns what was held back, with U+FFFD for a character that was cut off."""
        return self._held + self._bytes.decode(errors="replace")

"""Tokens to text, one token at a time, up to a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str] | None:
    """The marker that ends first, and where it starts: the same however the text arrived."""
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    return min(found)[1:] if found else None


def settled_length(text: str, markers: Sequence[str]) -> int:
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
    """Holds back the bytes of an unfinished character, and text that may become a stop string."""

    def __init__(self, pieces: Sequence[bytes], stops: Sequence[str] = ()) -> None:
        self._pieces = pieces
        self._stops = stops
        self._bytes = b""
        self._held = ""
        self.length = 0  # characters decoded so far, held ones included
        self.stopped = False

    def push(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that this token settles."""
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
        settled = settled_length(text, self._stops)
        self._held = text[settled:]
        return text[:settled]

    def flush(self) -> str:
        """At the end: what was held back, with U+FFFD for a character that was cut off."""
        return self._held + self._bytes.decode(errors="replace")

"""Tokens to text, one token at a time, up to a stop string."""

import re
from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Mapping, Sequence

_SURROGATES = range(0xD800, 0xE000)  # characters that decoded text never holds


def find_first(text: str, markers: Sequence[str], seen: int = 0) -> tuple[int, str] | None:
    """The marker that ends first after `seen` characters, and where it starts."""
    starts = ((text.find(marker, max(seen - len(marker) + 1, 0)), marker) for marker in markers)
    found = [(at + len(marker), at, marker) for at, marker in starts if at >= 0]
    if not found:
        return None
    _, start, marker = min(found)
    return start, marker


def emittable_length(text: str, markers: Sequence[str]) -> int:
    """How much of the text cannot be the beginning of a marker. Each such character costs one bisection."""
    ordered = sorted(markers)
    for at in range(max(len(text) - max(map(len, ordered), default=0) + 1, 0), len(text)):
        tail = text[at:]
        index = bisect_left(ordered, tail)
        if index < len(ordered) and ordered[index].startswith(tail):
            return at
    return len(text)


class Stops:
    """A request's stop strings, which may spell tokens that the reply's text leaves out.

    Such a token gets a one-character stand-in, so that only a stop that spells all of it can match it.
    """

    def __init__(self, strings: Sequence[str] = (), hidden: Mapping[int, str] = {}) -> None:
        self.strings = [string for string in strings if string]
        self.spellings = {string: string for string in self.strings}  # each as the request has it
        joined = "\0".join(self.strings)
        spelled = [token for token, spelling in hidden.items() if spelling in joined] if joined else []
        self.stand_ins = dict(zip(spelled, map(chr, _SURROGATES), strict=False))
        self.erase = dict.fromkeys(map(ord, self.stand_ins.values()))  # for `str.translate`
        if by_spelling := {hidden[token]: stand_in for token, stand_in in self.stand_ins.items()}:
            pattern = re.compile("|".join(map(re.escape, sorted(by_spelling, key=len, reverse=True))))
            self.spellings |= {
                pattern.sub(lambda at: by_spelling[at[0]], stop): stop for stop in self.strings
            }
            self.strings = list(self.spellings)


class TextStream:
    """Detokenises incrementally. Holds back an unfinished character, and what may become a stop string."""

    def __init__(
        self, pieces: Sequence[bytes], stops: Stops | None = None, strip_space: bool = False
    ) -> None:
        """`strip_space` drops the space that SentencePiece puts before the first word of a text."""
        self._pieces = pieces
        self._stops = stops or Stops()
        self._strip_space = strip_space
        self._bytes = b""
        self._held = ""
        self.length = 0  # characters decoded so far, held ones included
        self.stop: str | None = None  # the stop string that ended the text

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def push(self, token: int, may_stop: bool = True) -> str:
        """Adds a token, and returns the text that need no longer be held back."""
        data = self._bytes + self._pieces[token]
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        self.length += len(text)
        stops = self._stops
        if not stops.strings:
            return text
        text = self._held + text + stops.stand_ins.get(token, "")
        if may_stop and (found := find_first(text, stops.strings, seen=len(self._held))):
            self.stop = stops.spellings[found[1]]
            self._bytes, self._held = b"", ""
            return text[: found[0]].translate(stops.erase)
        emittable = emittable_length(text, stops.strings)
        self._held = text[emittable:]
        return text[:emittable].translate(stops.erase)

    def flush(self) -> str:
        """Ends the stream. Returns what was held back, with U+FFFD for a character that was cut off."""
        return self._held.translate(self._stops.erase) + self._bytes.decode(errors="replace")

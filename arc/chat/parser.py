"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Collection
from dataclasses import replace

from arc.chat.format import ToolSyntax, ToolUse
from arc.chat.reader import Parse, Reader, Reply, Text, Trimmer


def pending_reasoning(prompt: str, tags: tuple[str, str] | None) -> tuple[str, str] | None:
    """The reasoning tags still to come after this prompt, which may have written one or both itself."""
    if tags is None:
        return None
    opening, closing = tags
    if prompt.rstrip().endswith(closing):
        return None
    return ("", closing) if prompt.rstrip().endswith(opening) else tags


class ReplyParser:
    def __init__(
        self,
        reasoning_tags: tuple[str, str] | None,
        tools: tuple[ToolSyntax, ToolUse] | None,
        tag_tokens: Collection[int] = (),
        continues: bool = False,
    ) -> None:
        """If the reasoning tags have `tag_tokens`, their spelling in other tokens is only a quotation.

        A reply that `continues` the prompt's last message keeps the white space at its start.
        """
        self.reply = Reply()
        self.done = False  # the reply is complete, even if the model would write on
        self.thinking = reasoning_tags is not None and not reasoning_tags[0]
        self._continues = continues
        self._tools = tools
        self._tag_tokens = tag_tokens
        self._tag_ends: set[int] = set()
        self._length = 0
        self._reader = Reader()
        self._steps = self._parse(reasoning_tags)

    def note_token(self, token: int, end: int) -> None:
        """Says where in the text a token ends, before that text is fed."""
        if token in self._tag_tokens:
            self._tag_ends.add(end)

    def feed(self, text: str, last: bool = False, cut_short: bool = False) -> None:
        """`cut_short` says that a limit or a stop string ended the text, and not the model."""
        self._length += len(text)
        self._reader.text += text
        self._reader.ended, self._reader.cut_short = last, cut_short
        self.done = next(self._steps, "returned") == "returned"

    def _parse(self, tags: tuple[str, str] | None) -> Parse[None]:
        reader = self._reader
        if tags and self._continues:
            yield from self._parse_thought(tags[1])
            yield from reader.space()
        elif tags:
            opening, closing = tags
            space = yield from reader.space()
            found = yield from reader.accept(opening)
            if not opening or (found and self._read_a_tag()):
                self.thinking = True
                yield from reader.space()
                yield from self._parse_thought(closing)
                yield from reader.space()
            else:
                reader.unread(space + opening if found else space)
        if self._tools:
            syntax, use = self._tools
            yield from syntax.parse(reader, self.reply, use)
        else:
            yield from reader.rest(self.reply.content.append)

    def _read_a_tag(self) -> bool:
        """Whether the spelling just consumed was a reasoning tag, rather than a quotation of one."""
        return not self._tag_tokens or self._length - len(self._reader.text) in self._tag_ends

    def _parse_thought(self, closing: str) -> Parse[None]:
        """Reads reasoning. If the model ends on calls and never closes it, they are left to be parsed."""
        reader, thought = self._reader, Trimmer(self.reply.reasoning.append)
        call_opening = self._tools[0].opening.strip() if self._tools else ""
        markers = [closing, call_opening] if call_opening else [closing]
        held: list[list[str]] = []  # the text from each opening of a call to the next
        while True:
            marker = yield from reader.until(markers, held[-1].append if held else thought)
            if marker is None or (marker == closing and self._read_a_tag()):
                break
            if marker == call_opening:
                held.append([])
            (held[-1].append if held else thought)(marker)
        self.thinking = False
        pieces = ["".join(parts) for parts in held]
        first_call = len(pieces) if marker or reader.cut_short else self._start_of_last_calls(pieces)
        thought("".join(pieces[:first_call]))
        if first_call < len(pieces):
            reader.unread("".join(pieces[first_call:]))
        elif marker is None:
            thought.flush()

    def _start_of_last_calls(self, pieces: list[str]) -> int:
        """The index from which the pieces hold nothing but complete calls."""
        tools = self._tools and (self._tools[0], replace(self._tools[1], parallel=True))
        start, trial = 0, ReplyParser(None, tools)
        for count, piece in enumerate(pieces, 1):
            trial.feed(piece, last=count == len(pieces))
            if trial.reply.malformed or any(isinstance(delta, Text) for delta in trial.reply.take()):
                start, trial = count, ReplyParser(None, tools)
        return start

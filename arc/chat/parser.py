"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from arc.chat.format import ToolSyntax, ToolUse
from arc.chat.reader import Parse, Reader, Reply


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
        self, reasoning_tags: tuple[str, str] | None, tools: tuple[ToolSyntax, ToolUse] | None
    ) -> None:
        self.reply = Reply()
        self.done = False  # the reply is complete, even if the model would write on
        self._reader = Reader()
        self._steps = _parse(self._reader, self.reply, reasoning_tags, tools)

    def feed(self, text: str, last: bool = False) -> None:
        self._reader.text += text
        self._reader.ended = last
        self.done = next(self._steps, "returned") == "returned"


def _parse(
    reader: Reader, reply: Reply, tags: tuple[str, str] | None, tools: tuple[ToolSyntax, ToolUse] | None
) -> Parse[None]:
    if tags:
        opening, closing = tags
        space = yield from reader.space()
        if (yield from reader.accept(opening)):
            yield from reader.space()
            yield from reader.until([closing], reply.reasoning.append, trim=True)
            yield from reader.space()
        else:
            reader.text = space + reader.text
    if tools:
        syntax, use = tools
        yield from syntax.parse(reader, reply, use)
    else:
        yield from reader.rest(reply.content.append)

"""One sequence of a generation: the engine's outputs in, events out."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from arc.chat.parser import ReplyParser
from arc.chat.reader import Text
from arc.chat.text import Stops, TextStream
from arc.frontend.events import Event, Finish, Logprobs, PromptLogprobs, TokenLogprob, Tokens
from arc.frontend.request import Settings
from arc.types.request import LOGPROB_FLOOR, Logprob, Output, Request


class Vocabulary(NamedTuple):
    """How the tokens of one request's choices become text."""

    pieces: Sequence[bytes]
    shown: Sequence[bytes]  # what each token adds to a reply's text
    stops: Stops = Stops()
    strip_space: bool = False  # the reply is a text of its own, whose first word has no space before it

    @staticmethod
    @cache
    def without_text(size: int) -> "Vocabulary":
        return Vocabulary([b""] * size, [b""] * size)

    def describe(self, token: int, logprob: float | None) -> TokenLogprob:
        piece = self.pieces[token]
        try:
            text = piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
        if logprob is not None and not logprob > LOGPROB_FLOOR:  # true of NaN too
            logprob = LOGPROB_FLOOR
        return TokenLogprob(text, piece, logprob, token=token)


class Choice:
    """Absorbs outputs, and `take` gives the events since the last call. A stream takes often and a whole
    reply once, so the two cannot disagree."""

    def __init__(
        self,
        request: Request,
        settings: Settings,
        vocabulary: Vocabulary,
        parser: ReplyParser,
        echo: str | list[int] | None,
    ) -> None:
        self.request = request
        self.echoes = echo is not None
        self.finish_reason: str | None = None
        self.generated = 0
        self.reasoned = 0
        self.cached_tokens = 0
        self.queued_seconds = 0.0
        self._settings = settings
        self._vocabulary = vocabulary
        self._parser = parser
        self._stream = TextStream(vocabulary.shown, vocabulary.stops, vocabulary.strip_space)
        self._tokens: list[int] = []
        self._logprobs: list[tuple[Logprob, int]] = []  # each with where its token starts in the text
        self._echo = echo  # the prompt as it was sent, until it has been echoed
        self._only_echo = settings.max_tokens == 0
        self._echo_length = 0
        self._prompt_logprobs: list[Logprob] | None = None  # from the first output until they are taken

    def absorb(self, output: Output) -> None:
        """Adds an output token by token, so that a reply's end does not depend on how many a step yields."""
        if not self.generated:
            self.cached_tokens, self.queued_seconds = output.cached_tokens, output.queued_seconds
            self._prompt_logprobs = output.prompt_logprobs
        if self._only_echo:
            self.finish_reason = "length"
            return
        stream = self._stream
        # The token that stopped the engine is counted and scored, but is no part of the text.
        with_text = len(output.tokens) - (output.finish_reason == "stop")
        for at, token in enumerate(output.tokens):
            self.generated += 1
            self._tokens.append(token)
            if output.logprobs and self._settings.logprobs is not None:
                self._logprobs.append((output.logprobs[at], stream.length))
            if at < with_text:
                text = stream.push(token, may_stop=self.generated >= self.request.min_tokens)
                self._parser.note_token(token, stream.length)
                was_thinking = self._parser.thinking
                self._parser.feed(text)
                self.reasoned += was_thinking and self._parser.thinking
                if self._parser.done or stream.stopped:
                    return self._finish("stop")
        if output.finish_reason:
            self._finish(output.finish_reason)

    def _finish(self, reason: str) -> None:
        reply, cut_short = self._parser.reply, reason != "stop" or self._stream.stopped
        self._parser.feed(self._stream.flush(), last=True, cut_short=cut_short)
        called = reason == "stop" and reply.call_count and not reply.malformed
        self.finish_reason = "tool_calls" if called else reason

    def take(self) -> list[Event]:
        events: list[Event] = []
        entries: list[TokenLogprob] = []
        if self._echo is not None:
            text, entries = self._echo_prompt()
            events.append(Text(text))
            self._echo, self._echo_length = None, len(text)
        events += self._parser.reply.take()
        events.append(Tokens(self._tokens))
        if (top := self._settings.logprobs) is not None:
            entries += [self._entry(logprob, top, self._echo_length + at) for logprob, at in self._logprobs]
            events.append(Logprobs(entries))
        if (top := self._settings.prompt_logprobs) is not None and self._prompt_logprobs is not None:
            events.append(PromptLogprobs([self._entry(logprob, top) for logprob in self._prompt_logprobs]))
        if self.finish_reason:
            events.append(Finish(self.finish_reason, self._stream.stop))
        self._tokens, self._logprobs, self._prompt_logprobs = [], [], None
        return events

    def _echo_prompt(self) -> tuple[str, list[TokenLogprob]]:
        stream, parts, offsets = TextStream(self._vocabulary.pieces), [], []
        for token in self.request.prompt:
            offsets.append(stream.length)
            parts.append(stream.push(token))
        text = "".join(parts) + stream.flush()
        if isinstance(self._echo, str):
            # The tokenizer may have put a BOS or a space before the text that was sent.
            added = max(text.find(self._echo), 0)
            text, offsets = self._echo, [max(offset - added, 0) for offset in offsets]
        if (top := self._settings.logprobs) is None:
            return text, []
        first = self._vocabulary.describe(self.request.prompt[0], None)
        scored = zip(self._prompt_logprobs or (), offsets[1:], strict=True)
        return text, [first, *(self._entry(logprob, top, offset) for logprob, offset in scored)]

    def _entry(self, logprob: Logprob, top: int, offset: int = 0) -> TokenLogprob:
        describe = self._vocabulary.describe
        entry = describe(logprob.token, logprob.logprob)
        entry.offset, entry.top = offset, [describe(token, value) for token, value in logprob.top[:top]]
        return entry

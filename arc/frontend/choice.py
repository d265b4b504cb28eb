"""One choice of an answer. It absorbs the engine's outputs, and `take` gives what has come since the last
call. A stream takes often and a whole answer once, so the two cannot disagree."""

import secrets
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from arc.chat.parser import ReplyParser
from arc.chat.reader import CallDelta
from arc.chat.text import TextStream
from arc.server.openai import wire
from arc.types.request import LOGPROB_FLOOR, Logprob, Output, Request


class Vocabulary(NamedTuple):
    pieces: Sequence[bytes]
    shown: Sequence[bytes]  # what each token adds to an answer's text

    @staticmethod
    @cache
    def without_text(size: int) -> "Vocabulary":
        return Vocabulary([b""] * size, [b""] * size)

    def spell(self, token: int) -> str:
        """Differs from token to token, since completions use it as a key."""
        piece = self.pieces[token]
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR  # NaN fails the test too


class Choice:
    def __init__(self, index: int, request: Request, body: wire.Generation, vocabulary: Vocabulary) -> None:
        self.index = index
        self.request = request
        self.finish_reason: str | None = None
        self.generated = 0
        self.cached_tokens = 0
        self._vocabulary = vocabulary
        self._return_token_ids = body.return_token_ids
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self._stream = TextStream(vocabulary.shown, [stop for stop in stops if stop])
        self._taken = False
        self._tokens: list[int] = []
        self._logprobs: list[tuple[Logprob, int]] = []  # each with where its token starts in the text

    def absorb(self, output: Output) -> None:
        """Token by token, so that where the answer ends does not depend on how many a step yields."""
        if not self.generated:
            self.cached_tokens = output.cached_tokens
        stream = self._stream
        # The token that stopped the engine is counted and scored, but is no part of the text.
        with_text = len(output.tokens) - (output.finish_reason == "stop")
        for at, token in enumerate(output.tokens):
            self.generated += 1
            self._tokens.append(token)
            if output.logprobs:
                self._logprobs.append((output.logprobs[at], stream.length))
            if at < with_text:
                complete = self._add_text(
                    stream.push(token, self.generated >= self.request.min_tokens), False
                )
                if complete or stream.stopped:
                    return self._finish("stop")
        if output.finish_reason:
            self._finish(output.finish_reason)

    def _finish(self, reason: str) -> None:
        self._add_text(self._stream.flush(), True)
        self.finish_reason = reason

    def take(self, streaming: bool) -> dict[str, Any]:
        choice = self._take_text(streaming)
        choice["index"] = self.index
        choice["logprobs"] = None if self.request.logprobs is None else self._take_logprobs()
        choice["finish_reason"] = self.finish_reason
        if self._return_token_ids:
            choice["token_ids"] = self._tokens
        self._tokens, self._logprobs, self._taken = [], [], True
        return choice

    def _add_text(self, text: str, last: bool) -> bool:
        """Returns whether the answer is complete."""
        raise NotImplementedError

    def _take_text(self, streaming: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _take_logprobs(self) -> dict[str, Any]:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(
        self,
        index: int,
        request: Request,
        body: wire.CompletionRequest,
        vocabulary: Vocabulary,
        prompt: str | list[int],
    ) -> None:
        super().__init__(index, request, body, vocabulary)
        self._text: list[str] = []
        self._prompt = prompt if body.echo else None
        self._only_echo = body.max_tokens == 0 and not body.max_completion_tokens
        self._prompt_logprobs: list[Logprob] = []
        self._prompt_offsets: list[int] = []
        self._echo_length = 0

    def absorb(self, output: Output) -> None:
        if output.prompt_logprobs:
            self._prompt_logprobs = output.prompt_logprobs
        if self._only_echo:
            self.cached_tokens, self.finish_reason = output.cached_tokens, "length"
        else:
            super().absorb(output)

    def _add_text(self, text: str, last: bool) -> bool:
        self._text.append(text)
        return False

    def _take_text(self, streaming: bool) -> dict[str, Any]:
        text, self._text = "".join(self._text), []
        return {"text": text if self._taken or self._prompt is None else self._echo() + text}

    def _echo(self) -> str:
        stream, parts = TextStream(self._vocabulary.pieces), []
        for token in self.request.prompt:
            self._prompt_offsets.append(stream.length)
            parts.append(stream.push(token))
        text = "".join(parts) + stream.flush()
        if isinstance(self._prompt, str):
            # The tokenizer may have put a BOS or a space before the text that was sent.
            added = max(text.find(self._prompt), 0)
            self._prompt_offsets = [max(offset - added, 0) for offset in self._prompt_offsets]
            text = self._prompt
        self._echo_length = len(text)
        return text

    def _take_logprobs(self) -> dict[str, Any]:
        spell = self._vocabulary.spell
        scored = [(logprob, self._echo_length + offset) for logprob, offset in self._logprobs]
        rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        if self._prompt is not None and not self._taken:
            rows.append((spell(self.request.prompt[0]), None, None, 0))
            scored[:0] = zip(self._prompt_logprobs, self._prompt_offsets[1:], strict=True)
        for logprob, offset in scored:
            top: dict[str, float] = {}
            for token, value in (*logprob.top, (logprob.token, logprob.logprob)):
                top.setdefault(spell(token), _finite(value))
            rows.append((spell(logprob.token), _finite(logprob.logprob), top, offset))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        request: Request,
        body: wire.ChatRequest,
        vocabulary: Vocabulary,
        parser: ReplyParser,
    ) -> None:
        super().__init__(index, request, body, vocabulary)
        self._parser = parser
        self._show_reasoning = not (body.reasoning and body.reasoning.exclude)

    def _add_text(self, text: str, last: bool) -> bool:
        self._parser.feed(text, last)
        return self._parser.done

    def _finish(self, reason: str) -> None:
        super()._finish(reason)
        if reason == "stop" and self._parser.reply.call_count:
            self.finish_reason = "tool_calls"

    def _take_text(self, streaming: bool) -> dict[str, Any]:
        reasoning, content, calls = self._parser.reply.take()
        message: dict[str, Any] = {} if self._taken else {"role": "assistant"}
        if content or not (reasoning or calls):
            message["content"] = content
        elif not streaming:
            message["content"] = None
        if reasoning and self._show_reasoning:
            message["reasoning_content"] = message["reasoning"] = reasoning  # clients read one or the other
        if calls:
            message["tool_calls"] = [_wire_call(call, streaming) for call in calls]
        return {"delta" if streaming else "message": message}

    def _take_logprobs(self) -> dict[str, Any]:
        vocabulary = self._vocabulary

        def entry(token: int, logprob: float) -> dict[str, Any]:
            piece = vocabulary.pieces[token]
            return {"token": vocabulary.spell(token), "logprob": _finite(logprob), "bytes": list(piece)}

        return {
            "content": [
                entry(scored.token, scored.logprob)
                | {"top_logprobs": [entry(*other) for other in scored.top]}
                for scored, _ in self._logprobs
            ]
        }


def _wire_call(call: CallDelta, streaming: bool) -> dict[str, Any]:
    index = {"index": call.index} if streaming else {}
    if call.name is None:
        return {**index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

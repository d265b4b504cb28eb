"""The events of one choice, and `fold`, which sums them up.

Reasoning, text and calls come in the order that the model wrote them. Each run of events then ends with
`Tokens`, any `Logprobs` and `PromptLogprobs`, `Finish` if the choice has ended, and `Usage`.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from arc.chat.reader import CallArguments, CallStart, Delta, Reasoning, Text


class Tokens(Struct):
    ids: list[int]


class TokenLogprob(Struct, gc=False):
    text: str  # differs from token to token, even where the bytes are not text
    piece: bytes
    logprob: float | None  # finite; None for the first token of an echoed prompt, which nothing predicts
    offset: int = 0  # where the token starts in the raw text
    top: Sequence["TokenLogprob"] = ()
    token: int = -1


class Logprobs(Struct):
    entries: list[TokenLogprob]


class PromptLogprobs(Struct):
    entries: list[TokenLogprob]  # from the prompt's second token on


class Finish(Struct):
    reason: str  # "stop", "length" or "tool_calls"
    stop: str | None = None  # the stop string that ended the text


class Usage(Struct, frozen=True):
    """The whole generation's counts so far. A prompt counts once, however many choices share it."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # those of the completion that lie between the reasoning tags


Event = Delta | Tokens | Logprobs | PromptLogprobs | Finish | Usage


class Call(Struct):
    index: int
    name: str | None  # None if the call started before the events that were folded
    arguments: str = ""


class Completion(Struct):
    """What some events of one choice add up to: its whole reply, or one chunk of a stream."""

    parts: list[Reasoning | Text | Call] = []
    token_ids: list[int] = []
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    finish_reason: str | None = None
    stop: str | None = None
    usage: Usage = Usage()

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]


def fold(events: Iterable[Event]) -> Completion:
    """Sums up events, joining neighbours of one kind. The result is the same however they were cut."""
    whole, call = Completion(), None
    parts = whole.parts
    for event in events:
        if isinstance(event, (Text, Reasoning)):
            if parts and isinstance(last := parts[-1], type(event)):
                parts[-1] = type(event)(last.text + event.text)
            else:
                parts.append(event)
        elif isinstance(event, Tokens):
            whole.token_ids += event.ids
        elif isinstance(event, Usage):
            whole.usage = event
        elif isinstance(event, CallStart):
            parts.append(call := Call(event.index, event.name))
        elif isinstance(event, CallArguments):
            if call is None:
                parts.append(call := Call(event.index, None))
            call.arguments += event.text
        elif isinstance(event, Logprobs):
            whole.logprobs = whole.logprobs or []
            whole.logprobs += event.entries
        elif isinstance(event, PromptLogprobs):
            whole.prompt_logprobs = event.entries
        else:
            whole.finish_reason, whole.stop = event.reason, event.stop
    return whole

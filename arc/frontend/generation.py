"""One request in progress. The same code drives it on the server's engine and on one in this process."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from arc.chat.tokenizer import Tokenizer
from arc.engine.client import EngineClient, Listener
from arc.frontend.choice import Choice
from arc.frontend.events import Completion, Event, Usage, fold
from arc.types.errors import ArcError, RequestError
from arc.types.request import Output, Request

if TYPE_CHECKING:
    from arc.engine.engine import Engine

Notify = Callable[[Choice | None], None]  # told of each choice that advances; of a failure with None


class EngineError(ArcError):
    """The engine died, stalled, was shut down, or could not compute this request."""


class InProcessClient:
    """Gives an engine in this process the interface of `EngineClient`. It advances only in `step`."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._listeners: dict[str, Listener] = {}

    def use_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Gives the engine the frontend's tokenizer, which grammars need."""
        self.engine.grammars.tokenizer = tokenizer.guidance if tokenizer else None

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        for request in requests:
            self.engine.submit(request)
            self._listeners[request.id] = listener

    def cancel(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if self._listeners.pop(request_id, None):
                self.engine.cancel(request_id)

    def step(self) -> None:
        for output in self.engine.step():
            find = self._listeners.pop if output.finish_reason else self._listeners.get
            if listener := find(output.id, None):
                listener.on_output(output)

    def close(self) -> None:
        self._listeners.clear()
        self.engine.close()


class Generation:
    """`start` it, and then either `take` its events as they come, or read `completions` once it is `over`."""

    def __init__(self, choices: list[Choice], n: int) -> None:
        """Each run of `n` choices shares a prompt."""
        self.choices = choices
        self.error: Exception | None = None
        self._indices = {choice.request.id: index for index, choice in enumerate(choices)}
        self._first_choices = choices[::n]
        self._prompt_tokens = sum(len(choice.request.prompt) for choice in self._first_choices)
        self._unfinished = len(choices)
        self._advanced: dict[int, Choice] = {}  # since the last `take`

    @property
    def over(self) -> bool:
        return not self._unfinished or self.error is not None

    def start(self, client: EngineClient | InProcessClient, notify: Notify = lambda choice: None) -> None:
        """Submits all choices together."""
        self._client, self._notify = client, notify
        client.submit([choice.request for choice in self.choices], self)

    def cancel(self) -> None:
        self._client.cancel(self._indices)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.cancel()
        self._notify(None)

    def on_failure(self, message: str) -> None:
        self.fail(EngineError(message))

    def on_output(self, output: Output) -> None:
        if output.finish_reason == "error":
            kind = EngineError if output.fault == "engine" else RequestError
            return self.fail(kind(output.error or "the engine refused this request"))
        index = self._indices[output.id]
        choice = self.choices[index]
        try:
            choice.absorb(output)
        except Exception as error:  # a bug, perhaps in a plugin's parser, must not end other requests
            return self.fail(error)
        self._advanced[index] = choice
        if choice.finish_reason:
            self._unfinished -= 1
            self._client.cancel([output.id])  # a stop string or the parser can end it before the engine does
        self._notify(choice)

    def take(self) -> dict[int, list[Event]]:
        """The new events of each choice that has advanced, however far, by the choice's index."""
        if not self._advanced:
            return {}
        advanced, self._advanced, usage = self._advanced, {}, self.usage()
        return {index: [*choice.take(), usage] for index, choice in advanced.items()}

    def completions(self) -> list[Completion]:
        """Takes all events, and folds them into the whole reply of each choice."""
        events = self.take()
        return [fold(events[index]) for index in range(len(self.choices))]

    def usage(self) -> Usage:
        cached = sum([choice.cached_tokens for choice in self._first_choices])
        generated = sum([choice.generated for choice in self.choices])
        return Usage(
            self._prompt_tokens, cached, generated, sum([choice.reasoned for choice in self.choices])
        )

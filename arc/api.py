"""Arc from Python: the server's engine and request handling, in the caller's own process."""

import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec
import structlog

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.config.announce import announce
from arc.config.options import DEFAULT_MODEL, EngineOptions
from arc.config.resolve import resolve
from arc.engine.status import Status
from arc.frontend.events import Completion, fold
from arc.frontend.frontend import Frontend, load_codec
from arc.frontend.generation import Generation, InProcessClient
from arc.plugins.discovery import find_flag
from arc.server.openai.responders import ChatResponder, OpenAIResponder, TextResponder, tool_call
from arc.server.protocol import Responder, Service
from arc.system.logs import configure_logging
from arc.types.errors import ArcError, RequestError, UsageError
from flags import FlagValue

__all__ = ["LLM", "Answer", "ArcError", "EngineOptions"]

Messages = str | Sequence[Mapping[str, Any]]  # one user message, or a conversation in OpenAI's shape


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's shape, as are the logprobs
    logprobs: dict[str, Any] | None
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"


class LLM:
    """A loaded model. Use it from one thread.

    `settings` are the fields of the HTTP API's request bodies, such as `max_tokens` and `tools`.
    """

    def __init__(
        self, model: str | EngineOptions = DEFAULT_MODEL, flags: Mapping[str, FlagValue] | None = None
    ) -> None:
        """Loads the model. `flags` beat the environment."""
        if not structlog.is_configured():
            configure_logging()
        options = EngineOptions(model_id=model) if isinstance(model, str) else model
        if options.simulated_acceptance is not None:
            raise UsageError("simulated_acceptance gives wrong answers, and is only for arc bench")
        try:
            options = msgspec.convert(msgspec.structs.asdict(options), EngineOptions)
        except msgspec.ValidationError as error:
            raise UsageError(f"EngineOptions: {error}") from None
        given = {find_flag(name).name: str(value) for name, value in (flags or {}).items()}
        self.config = resolve(options, {**os.environ, **given})
        announce(self.config)
        codec = load_codec(self.config)
        threading.stack_size(THREAD_STACK_BYTES)
        self._preparer = ThreadPoolExecutor(1)  # checking a deep schema would overflow the caller's stack

        from arc.engine.engine import Engine  # after the checks, so that a mistake costs no import of torch

        engine = Engine(self.config)
        self._client = InProcessClient(engine)
        self.service = Service(Frontend(self.config, codec, engine.limits))
        self.service.frontend.announce()
        self._closed = False

    def chat(self, messages: Messages, **settings: Any) -> Answer:
        return self.chat_many([messages], **_single(settings))[0]

    def chat_many(self, conversations: Iterable[Messages], **settings: Any) -> list[Answer]:
        """Answers the conversations together. The answers are in order, `n` for each."""
        settings = {"return_token_ids": True, **settings}
        return self._answers([self._chat(messages, settings) for messages in _many(conversations)])

    def complete(self, prompt: str | Sequence[int], **settings: Any) -> Answer:
        """Continues text or token ids, with no chat template."""
        return self.complete_many([prompt], **_single(settings))[0]

    def complete_many(self, prompts: Iterable[str | Sequence[int]], **settings: Any) -> list[Answer]:
        settings = {"return_token_ids": True, **settings}
        bodies = ({**settings, "prompt": p if isinstance(p, str) else list(p)} for p in _many(prompts))
        return self._answers([TextResponder(self.service, body) for body in bodies])

    def stream(self, messages: Messages, **settings: Any) -> Generator[str, None, None]:
        """Yields the answer's text as it is generated. Closing the generator cancels the request."""
        with closing(self.chunks(messages, **settings)) as chunks:
            yield from filter(None, (chunk.text for chunk in chunks))

    def status(self) -> Status:
        """What `GET /v1/arc/status` reports."""
        return self._client.engine.status()

    def close(self) -> None:
        """Frees the cache. The weights go when this object does."""
        if not self._closed:
            self._closed = True
            self._preparer.shutdown()
            self._client.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # What follows serves `arc run` too, and is not part of the stable API.

    def prepare(self, responder: Responder) -> Generation:
        self._check_open()
        return self._preparer.submit(responder.prepare).result()

    def chunks(self, messages: Messages, **settings: Any) -> Generator[Completion, None, None]:
        """Yields what each step adds to one answer."""
        generation = self.prepare(self._chat(messages, _single(settings)))
        with closing(self.run([generation], every_step=True)) as steps:
            for _ in steps:
                if generation.error:
                    raise generation.error
                yield from map(fold, generation.take().values())

    def run(
        self, generations: Iterable[Generation], every_step: bool = False
    ) -> Generator[Generation, None, None]:
        """Yields each generation once it is over, and starts more only as the engine has room."""
        waiting = iter(generations)
        running: list[Generation] = []
        try:
            while True:
                self._check_open()
                while len(running) < 2 * self.config.max_seqs and (generation := next(waiting, None)):
                    running.append(generation)
                    generation.start(self._client)
                if not running:
                    return
                self._client.step()
                # Taken first: while this generator is suspended, another call may finish more of them.
                over = {generation for generation in running if generation.over}
                yield from (generation for generation in running if every_step or generation in over)
                running = [generation for generation in running if generation not in over]
        finally:
            for generation in running:
                generation.cancel()

    def _check_open(self) -> None:
        if self._closed:
            raise ArcError("this LLM is closed")

    def _chat(self, messages: Messages, settings: dict[str, Any]) -> ChatResponder:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return ChatResponder(self.service, {**settings, "messages": turns})

    def _answers(self, responders: list[OpenAIResponder]) -> list[Answer]:
        generations = {self.prepare(responder): responder for responder in responders}
        with closing(self.run(generations)) as finished:
            for generation in finished:
                if generation.error:
                    raise generation.error
        return [
            Answer(
                text=completion.text,
                reasoning=completion.reasoning if responder.shows_reasoning else "",
                tool_calls=[tool_call(call) for call in completion.calls],
                logprobs=responder.logprobs(completion),
                token_ids=completion.token_ids if responder.body.return_token_ids else [],
                finish_reason=str(completion.finish_reason),
            )
            for generation, responder in generations.items()
            for completion in generation.completions()
        ]


def _single(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("n") not in (None, 1):
        raise RequestError("this method gives one answer; for n above 1 use chat_many or complete_many", "n")
    return settings


def _many(prompts: Iterable[Any]) -> Iterable[Any]:
    if isinstance(prompts, str):
        raise RequestError("give a list of prompts: a string would be read as one prompt per character")
    return prompts

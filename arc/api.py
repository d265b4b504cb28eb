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
from arc.frontend.frontend import Service, load_codec
from arc.frontend.generation import Job
from arc.plugins.discovery import find_flag
from arc.server.openai import wire
from arc.system.logs import configure_logging
from arc.types.errors import ArcError, RequestError, UsageError
from arc.types.status import Status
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


@dataclass(eq=False)
class Flight:
    """A job in the engine."""

    job: Job
    error: RequestError | None = None

    @property
    def over(self) -> bool:
        return self.job.done or self.error is not None


class LLM:
    """A loaded model. Use it from one thread.

    `settings` are the fields of the HTTP API's request bodies, such as `max_tokens` and `tools`.
    """

    def __init__(
        self, model: str | EngineOptions = DEFAULT_MODEL, flags: Mapping[str, FlagValue] | None = None
    ) -> None:
        """`flags` beat the environment."""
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

        self._engine = Engine(self.config)
        self._service = Service(self.config, codec, self._engine.limits)
        self._service.announce()
        # By request id. Shared by all calls, since a half-read stream advances while another call runs.
        self._flights: dict[str, Flight] = {}
        self._closed = False

    def chat(self, messages: Messages, **settings: Any) -> Answer:
        return self.chat_many([messages], **_single(settings))[0]

    def chat_many(self, conversations: Iterable[Messages], **settings: Any) -> list[Answer]:
        """Runs them together. The answers are in order, `n` for each conversation."""
        settings = {"return_token_ids": True, **settings}
        return self._answers([self.chat_job(messages, **settings) for messages in _many(conversations)])

    def complete(self, prompt: str | Sequence[int], **settings: Any) -> Answer:
        """Continues text or token ids, with no chat template."""
        return self.complete_many([prompt], **_single(settings))[0]

    def complete_many(self, prompts: Iterable[str | Sequence[int]], **settings: Any) -> list[Answer]:
        settings = {"return_token_ids": True, **settings}
        bodies = ({**settings, "prompt": p if isinstance(p, str) else list(p)} for p in _many(prompts))
        return self._answers([self.job("/v1/completions", body) for body in bodies])

    def stream(self, messages: Messages, **settings: Any) -> Generator[str, None, None]:
        """The answer's text as it is generated. Closing the generator cancels the request."""
        with closing(self.deltas(self.chat_job(messages, **_single(settings)))) as deltas:
            yield from filter(None, (delta.get("content") for delta in deltas))

    def status(self) -> Status:
        """What `GET /v1/arc/status` reports."""
        return self._engine.status()

    def close(self) -> None:
        """Frees the cache. The weights go when this object does."""
        if not self._closed:
            self._closed = True
            self._preparer.shutdown()
            self._engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # What follows serves `arc run` too, and is not part of the stable API.

    def job(self, url: str, body: dict[str, Any]) -> Job:
        if self._closed:
            raise ArcError("this LLM is closed")
        return self._preparer.submit(self._prepare, url, body).result()

    def _prepare(self, url: str, body: dict[str, Any]) -> Job:
        if url == "/v1/chat/completions":
            return self._service.chat(wire.parse(wire.ChatRequest, body))
        if url == "/v1/completions":
            return self._service.completion(wire.parse(wire.CompletionRequest, body))
        raise RequestError(f"url is {url!r}; it must be /v1/chat/completions or /v1/completions", "url")

    def chat_job(self, messages: Messages, **settings: Any) -> Job:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        return self.job("/v1/chat/completions", {**settings, "messages": turns})

    def deltas(self, job: Job) -> Generator[dict[str, Any], None, None]:
        with closing(self.run([job], every_step=True)) as flights:
            for flight in flights:
                if flight.error:
                    raise flight.error
                yield from (choice["delta"] for chunk in job.chunks() for choice in chunk["choices"])

    def run(self, jobs: Iterable[Job], every_step: bool = False) -> Generator[Flight, None, None]:
        """Yields each job once it is over, and draws on `jobs` only as the engine has room."""
        waiting = iter(jobs)
        flying: list[Flight] = []
        try:
            while True:
                if self._closed:
                    raise ArcError("this LLM is closed")
                while len(flying) < 2 * self.config.max_seqs and (job := next(waiting, None)):
                    flying.append(self._launch(job))
                if not flying:
                    return
                self._step()
                # Taken first: while this generator is suspended, another call may finish more of them.
                over = {flight for flight in flying if flight.over}
                yield from (flight for flight in flying if every_step or flight in over)
                flying = [flight for flight in flying if flight not in over]
        finally:
            for flight in flying:
                self._land(flight)

    def _launch(self, job: Job) -> Flight:
        flight = Flight(job)
        for request in job.requests:
            self._engine.submit(request)
            self._flights[request.id] = flight
        return flight

    def _step(self) -> None:
        for output in self._engine.step():
            if flight := self._flights.get(output.id):
                try:
                    if flight.job.absorb(output):
                        self._engine.cancel(output.id)
                except RequestError as error:
                    flight.error = error
                if flight.over:
                    self._land(flight)

    def _land(self, flight: Flight) -> None:
        for request in flight.job.requests:
            if self._flights.pop(request.id, None) and not self._closed:
                self._engine.cancel(request.id)

    def _answers(self, jobs: list[Job]) -> list[Answer]:
        with closing(self.run(jobs)) as flights:
            for flight in flights:
                if flight.error:
                    raise flight.error
        return [_answer(choice) for job in jobs for choice in job.response()["choices"]]


def _answer(choice: dict[str, Any]) -> Answer:
    message = choice.get("message", {})
    return Answer(
        text=choice.get("text") or message.get("content") or "",
        reasoning=message.get("reasoning_content", ""),
        tool_calls=message.get("tool_calls", []),
        logprobs=choice["logprobs"],
        token_ids=choice.get("token_ids", []),
        finish_reason=choice["finish_reason"],
    )


def _single(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("n") not in (None, 1):
        raise RequestError("this method gives one answer; for n above 1 use chat_many or complete_many", "n")
    return settings


def _many(prompts: Iterable[Any]) -> Iterable[Any]:
    if isinstance(prompts, str):
        raise RequestError("give a list of prompts: a string would be read as one prompt per character")
    return prompts

"""Arc from Python: the server's engine and request handling, in the caller's own process."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import structlog

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.config.announce import announce
from arc.config.options import BENCH_OPTIONS, DEFAULT_MODEL, EngineOptions
from arc.config.resolve import resolve
from arc.engine.status import Status
from arc.frontend.events import Completion, fold
from arc.frontend.frontend import Frontend, load_codec
from arc.frontend.generation import Generation, InProcessClient
from arc.plugins.discovery import find_flag
from arc.server.openai.responders import ChatResponder, OpenAIResponder, TextResponder, tool_call
from arc.server.openai.wire import MAX_SEQUENCES
from arc.server.protocol import Responder, Service
from arc.system.logs import configure_logging
from arc.types.errors import ArcError, RequestError, UsageError
from flags import FlagValue, suggestion

__all__ = ["LLM", "Answer", "ArcError", "BatchError", "EngineOptions"]

Messages = str | Sequence[Mapping[str, Any]]  # one user message, or a conversation in OpenAI's shape
Each = Iterable[Mapping[str, Any]] | None  # settings for each prompt, which beat the shared ones
Parse = Callable[[Any, dict[str, Any]], OpenAIResponder]  # given a prompt and its settings
Item = TypeVar("Item")
Kind = TypeVar("Kind", bound=Responder)


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's shape, as are the logprobs
    logprobs: dict[str, Any] | None
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompt that the prefix cache held
    completion_tokens: int = 0


class BatchError(RequestError):
    """Some prompts of one call failed. `errors` has them by index; `answers` has None in their places."""

    errors: dict[int, Exception]
    answers: list[Answer | None]


class LLM:
    """A loaded model. Use it from one thread.

    `settings` are the fields of the HTTP API's request bodies, such as `max_tokens` and `tools`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | EngineOptions = DEFAULT_MODEL,
        flags: Mapping[str, FlagValue] | None = None,
        **options: Any,
    ) -> None:
        """Loads the model. `options` are fields of `EngineOptions`, and `flags` beat the environment."""
        if not structlog.is_configured():
            configure_logging()
        given = {find_flag(name).name: str(value) for name, value in (flags or {}).items()}
        self.config = resolve(_engine_options(model, options), {**os.environ, **given})
        announce(self.config)
        codec = load_codec(self.config)
        threading.stack_size(THREAD_STACK_BYTES)  # for the engine's threads that compile grammars

        from arc.engine.engine import Engine  # after the checks, so that a mistake costs no import of torch

        engine = Engine(self.config)
        self._client = InProcessClient(engine)
        self._client.use_tokenizer(codec.tokenizer if codec else None)
        self.service = Service(Frontend(self.config, codec, engine.limits))
        self.service.frontend.announce()
        self._closed = False

    def chat(self, messages: Messages, **settings: Any) -> Answer:
        return self._answer(self._chat, messages, settings)

    def chat_many(
        self, conversations: Iterable[Messages], each: Each = None, **settings: Any
    ) -> list[Answer]:
        """Answers the conversations together: in order, `n` for each. If any fails, raises BatchError."""
        return self._answers(self._chat, conversations, each, settings)

    def complete(self, prompt: str | Sequence[int], **settings: Any) -> Answer:
        """Continues text or token ids, with no chat template."""
        return self._answer(self._text, prompt, settings)

    def complete_many(
        self, prompts: Iterable[str | Sequence[int]], each: Each = None, **settings: Any
    ) -> list[Answer]:
        return self._answers(self._text, prompts, each, settings)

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
            self.service.frontend.close()
            self._client.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # What follows serves `arc run` too, and is not part of the stable API.

    def prepare(self, responder: Responder) -> Generation:
        self._check_open()
        return responder.prepare()

    def chunks(self, messages: Messages, **settings: Any) -> Generator[Completion, None, None]:
        """Yields what each step adds to one answer."""
        generation = self.prepare(self._chat(messages, _single(settings)))
        with closing(self.run([generation], every_step=True)) as steps:
            for _ in steps:
                if generation.error:
                    raise generation.error
                yield from map(fold, generation.take().values())

    def respond(
        self, items: Iterable[Item], parse: Callable[[Item], Kind]
    ) -> Generator[tuple[Item, tuple[Kind, Generation] | Exception], None, None]:
        """Yields each item as it ends, with its finished generation or its error, which costs no other."""
        running: dict[Generation, tuple[Item, Kind]] = {}
        refused: list[tuple[Item, Exception]] = []

        def generations() -> Generator[Generation, None, None]:
            for item in items:
                try:
                    responder = parse(item)
                    generation = self.prepare(responder)
                except Exception as error:
                    refused.append((item, error))
                else:
                    running[generation] = item, responder
                    yield generation

        with closing(self.run(generations())) as finished:
            for generation in finished:
                yield from refused
                refused.clear()
                item, responder = running.pop(generation)
                yield item, generation.error or (responder, generation)
        yield from refused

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
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else _listed(messages)
        return ChatResponder(self.service, {**settings, "messages": turns})

    def _text(self, prompt: str | Sequence[int], settings: dict[str, Any]) -> TextResponder:
        given = prompt if isinstance(prompt, str) else _listed(prompt)
        if isinstance(given, list) and any(isinstance(part, str | list | tuple) for part in given):
            raise RequestError("a prompt is text or token ids; for several, use complete_many", "prompt")
        return TextResponder(self.service, {**settings, "prompt": given})

    def _answer(self, parse: Parse, prompt: Any, settings: dict[str, Any]) -> Answer:
        try:
            return self._answers(parse, [prompt], None, _single(settings))[0]
        except BatchError as failure:
            raise failure.errors[0] from None

    def _answers(
        self, parse: Parse, prompts: Iterable[Any], each: Each, shared: dict[str, Any]
    ) -> list[Answer]:
        if isinstance(prompts, str):
            raise RequestError("give a list of prompts: a string would be read as one prompt per character")
        prompts = list(prompts)
        own = [{}] * len(prompts) if each is None else list(each)
        if len(own) != len(prompts) or not all(isinstance(settings, Mapping) for settings in own):
            raise RequestError(f"each must be a list of {len(prompts)} dicts, one for each prompt", "each")
        bodies = [{"return_token_ids": True, **shared, **settings} for settings in own]
        answers: dict[int, Sequence[Any]] = {}
        errors: dict[int, Exception] = {}
        with closing(
            self.respond(range(len(prompts)), lambda at: parse(prompts[at], bodies[at]))
        ) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, Exception):
                    n = bodies[index].get("n", 1)
                    errors[index] = outcome
                    answers[index] = [None] * (int(n) if n in range(1, MAX_SEQUENCES + 1) else 1)
                else:
                    answers[index] = _answers_of(*outcome)
        ordered = [answer for index in sorted(answers) for answer in answers[index]]
        if errors:
            index = min(errors)
            failure = BatchError(
                f"prompt {index}: {errors[index]} ({len(errors)} of {len(prompts)} prompts failed; "
                "this error's .answers holds the rest)",
                getattr(errors[index], "param", None),
            )
            failure.errors, failure.answers = dict(sorted(errors.items())), ordered
            raise failure from errors[index]
        return ordered


def _engine_options(model: str | os.PathLike[str] | EngineOptions, given: dict[str, Any]) -> EngineOptions:
    fields: dict[str, Any] = (
        msgspec.structs.asdict(model) if isinstance(model, EngineOptions) else {"model_id": model}
    )
    for name in given.keys() - EngineOptions.__struct_fields__:
        raise UsageError(f"{name} is not an engine option{suggestion(name, EngineOptions.__struct_fields__)}")
    fields = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in (fields | given).items()}
    if isinstance(fields.get("lora"), Mapping):
        fields["lora"] = [f"{name}={path}" for name, path in fields["lora"].items()]
    for name in BENCH_OPTIONS:
        if fields.get(name) is not None:
            raise UsageError(f"{name} gives wrong answers, and is only for arc bench")
    try:
        return msgspec.convert(fields, EngineOptions)
    except msgspec.ValidationError as error:
        raise UsageError(f"EngineOptions: {error}") from None


def _answers_of(responder: OpenAIResponder, generation: Generation) -> list[Answer]:
    return [
        Answer(
            text=completion.text,
            reasoning=completion.reasoning if responder.shows_reasoning else "",
            tool_calls=[tool_call(call) for call in completion.calls],
            logprobs=responder.logprobs(completion),
            token_ids=completion.token_ids if responder.body.return_token_ids else [],
            finish_reason=str(completion.finish_reason),
            prompt_tokens=completion.usage.prompt_tokens,
            cached_tokens=completion.usage.cached_tokens,
            completion_tokens=choice.generated,
        )
        for choice, completion in zip(generation.choices, generation.completions(), strict=True)
    ]


def _single(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("n") not in (None, 1):
        raise RequestError("this method gives one answer; for n above 1 use chat_many or complete_many", "n")
    return settings


def _listed(value: Any) -> Any:
    """Makes a list of any sequence. Anything else is left for the request's own checks to refuse."""
    return list(value) if isinstance(value, Iterable) else value

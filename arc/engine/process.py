"""The step loop's own process, and the messages that it exchanges with `arc.engine.client`.

The process has no thread for its socket and never waits on it while there is work, so a slow server cannot
delay a step. What it has yet to send is at most what the admitted requests can generate.
"""

import os
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import structlog
from msgspec import Raw, Struct
from msgspec.structs import replace

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.config.resolve import EngineConfig
from arc.engine.opening import open_engine
from arc.system.logs import configure_logging, guard_stderr
from arc.system.messages import Link, encode
from arc.system.signals import end_with_parent, leave_signals_to_the_server
from arc.types.errors import ArcError, RequestError, UsageError
from arc.types.request import Limits, Output, Request

if TYPE_CHECKING:
    from arc.engine.engine import Engine

HEARTBEAT_SECONDS = 0.25


class Start(Struct, tag=True):
    config: EngineConfig
    json_logs: bool


class UseTokenizer(Struct, tag=True):
    """Follows `Start`. The engine never reads tokenizer.json, so its masks and the server's text agree."""

    source: str | None  # None if grammars cannot be used
    size: int


class Submit(Struct, tag=True):
    """These requests reach the engine between the same two steps.

    The choices of one call share their large fields, both here and once they are unpacked.
    """

    requests: list[Request]
    repeated: list[list[str]]  # for each, the fields left empty because the request before it has them

    @classmethod
    def pack(cls, requests: Sequence[Request]) -> "Submit":
        packed = cls([], [])
        before: dict[str, Any] = {}
        for request in requests:
            fields = _large_fields(request)
            repeated = [name for name, value in before.items() if value and fields[name] is value]
            packed.requests.append(_with_fields(request, {name: type(fields[name])() for name in repeated}))
            packed.repeated.append(repeated)
            before = fields
        return packed

    def unpack(self) -> list[Request]:
        requests: list[Request] = []
        for request, repeated in zip(self.requests, self.repeated, strict=True):
            before = _large_fields(requests[-1]) if repeated else {}
            requests.append(_with_fields(request, {name: before[name] for name in repeated}))
        return requests


def _large_fields(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.prompt,
        "grammar": request.grammar,
        "stop_token_ids": request.stop_token_ids,
        "logit_bias": request.sampling.logit_bias,
    }


def _with_fields(request: Request, fields: dict[str, Any]) -> Request:
    if "logit_bias" in fields:
        fields["sampling"] = replace(request.sampling, logit_bias=fields.pop("logit_bias"))
    return replace(request, **fields) if fields else request


class Cancel(Struct, tag=True):
    ids: list[str]


class Stop(Struct, tag=True):
    """Asks for an orderly end, so that the other ranks do not take it for a death."""


class Ready(Struct, tag=True):
    limits: Limits
    status: Raw


class Stepped(Struct, tag=True):
    """Sent for each step that advanced, and as a heartbeat while idle or waiting for a grammar.

    So silence means a stall.
    """

    outputs: list[Output]
    status: Raw  # a `Status` of the same moment as the outputs, decoded only when someone asks


class Failed(Struct, tag=True):
    message: str
    usage: bool  # the options were at fault


def _step_for_ever(engine: "Engine", link: Link) -> None:
    steps, wait, fruitless, last_sent = 0, 0.0, 0, 0.0
    while True:
        outputs = []
        for message in link.receive(wait):
            outputs += _obey(engine, message)
        if not engine.idle:
            outputs += engine.step()
        status = engine.status()
        advanced = bool(outputs) or status.counters.steps != steps
        steps = status.counters.steps
        now = time.monotonic()
        # The wait for a grammar has a deadline of its own, which ends that request alone.
        beat = status.idle or (engine.scheduler.paused and now - last_sent >= HEARTBEAT_SECONDS)
        if advanced or (beat and not link.unsent):
            link.send(Stepped(outputs, Raw(encode(status))))
            last_sent = now
        # One fruitless step only launched work. After more, the engine is waiting for another thread.
        fruitless = 0 if advanced or status.idle else fruitless + 1
        wait = HEARTBEAT_SECONDS if status.idle else 0.001 if fruitless > 1 else 0.0


def _obey(engine: "Engine", message: Submit | Cancel | Stop) -> list[Output]:
    """Carries out a message, and returns an error for each request that the engine refuses."""
    refusals = []
    if isinstance(message, Stop):
        engine.close()
        os._exit(0)
    elif isinstance(message, Cancel):
        for request_id in message.ids:
            engine.cancel(request_id)
    else:
        for request in message.unpack():
            try:
                engine.submit(request)
            except RequestError as error:
                refusals.append(Output(id=request.id, finish_reason="error", error=str(error)))
    return refusals


def _serve(link: Link) -> None:
    messages: list[Any] = []

    def next_message() -> Any:
        while not messages:
            messages.extend(link.receive(HEARTBEAT_SECONDS))
        return messages.pop(0)

    start: Start = next_message()
    configure_logging(json=start.json_logs)
    try:
        engine = open_engine(start.config)
        tokenizer: UseTokenizer = next_message()
        if tokenizer.source is not None:
            engine.grammars.load_tokenizer(tokenizer.source, tokenizer.size)
        link.send(Ready(engine.limits, Raw(encode(engine.status()))))
        _step_for_ever(engine, link)
    except EOFError:
        raise
    except ArcError as error:
        link.send(Failed(str(error), isinstance(error, UsageError)))
    except Exception as error:
        structlog.get_logger().exception("the engine failed")
        link.send(Failed(f"the engine failed: {type(error).__name__}: {error}", False))
    while link.unsent:
        link.receive(HEARTBEAT_SECONDS)


def main() -> None:
    leave_signals_to_the_server()
    end_with_parent()
    guard_stderr()
    threading.stack_size(THREAD_STACK_BYTES)
    try:
        _serve(Link.to_parent(Start | UseTokenizer | Submit | Cancel | Stop))
    except EOFError:  # the server has gone
        os._exit(0)
    os._exit(1)  # no clean-up, which a broken GPU context can hang


if __name__ == "__main__":
    main()

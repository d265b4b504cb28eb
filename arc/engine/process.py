"""The step loop's own process, and the messages that it exchanges with `arc.engine.client`.

The process has no thread for its socket and never waits on it while there is work, so a slow server cannot
delay a step. What it has yet to send is at most what the admitted requests can generate.
"""

import os
import threading
from typing import TYPE_CHECKING

import structlog
from msgspec import Raw, Struct

from arc.chat.grammar import THREAD_STACK_BYTES
from arc.config.resolve import EngineConfig
from arc.system.logs import configure_logging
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


class Submit(Struct, tag=True):
    """These requests reach the engine between the same two steps."""

    requests: list[Request]


class Cancel(Struct, tag=True):
    ids: list[str]


class Stop(Struct, tag=True):
    """Asks for an orderly end, so that the other ranks do not take it for a death."""


class Ready(Struct, tag=True):
    limits: Limits
    status: Raw


class Stepped(Struct, tag=True):
    """Sent for each step that advanced, and as a heartbeat while idle. So silence means a stall."""

    outputs: list[Output]
    status: Raw  # a `Status` of the same moment as the outputs, decoded only when someone asks


class Failed(Struct, tag=True):
    message: str
    usage: bool  # the options were at fault


def _step_for_ever(engine: "Engine", link: Link) -> None:
    steps, wait, fruitless = 0, 0.0, 0
    while True:
        outputs = []
        for message in link.receive(wait):
            outputs += _obey(engine, message)
        if not engine.idle:
            outputs += engine.step()
        status = engine.status()
        advanced = bool(outputs) or status.counters.steps != steps
        steps = status.counters.steps
        if advanced or (status.idle and not link.unsent):
            link.send(Stepped(outputs, Raw(encode(status))))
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
        for request in message.requests:
            try:
                engine.submit(request)
            except RequestError as error:
                refusals.append(Output(id=request.id, finish_reason="error", error=str(error)))
    return refusals


def _serve(link: Link) -> None:
    while not (messages := link.receive(HEARTBEAT_SECONDS)):
        pass
    start: Start = messages[0]
    configure_logging(json=start.json_logs)
    try:
        from arc.engine.engine import Engine

        engine = Engine(start.config)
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
    threading.stack_size(THREAD_STACK_BYTES)
    try:
        _serve(Link.to_parent(Start | Submit | Cancel | Stop))
    except EOFError:  # the server has gone
        os._exit(0)
    os._exit(1)  # no clean-up, which a broken GPU context can hang


if __name__ == "__main__":
    main()

"""What a measurement drives, and the in-process kind of it."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from arc.bench.driver.guards import Void
from arc.engine.status import Status
from arc.types.errors import RequestError
from arc.types.request import Request

if TYPE_CHECKING:
    from arc.engine.engine import Engine

FIRST_DECODED = 1  # the index of a request's first token that does not come from its prefill
clock = time.perf_counter


@dataclass(slots=True)
class Flight:
    """One request, as its client sees it.

    It holds only numbers, which the garbage collector ignores: keeping an object per token would
    bring on collections inside the timed window.
    """

    request: Request
    sent: float = 0.0
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each token arrived
    finished: bool = False
    error: str | None = None

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > FIRST_DECODED

    def receive(self, tokens: list[int], now: float) -> None:
        self.tokens += tokens
        self.times += [now] * len(tokens)


class Target(Protocol):
    vocab_size: int
    in_process: bool  # if so, each `poll` of a busy engine is exactly one step

    def status(self) -> Status | None:
        """None from a server that is not an Arc."""

    def submit(self, flights: list[Flight]) -> None: ...

    def poll(self) -> list[Flight]:
        """Lets a moment's tokens arrive, and returns the flights that have finished since the last call."""

    def cancel_all(self) -> None: ...


class EngineTarget:
    in_process = True

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.vocab_size = engine.limits.vocab_size
        self.open: dict[str, Flight] = {}

    def status(self) -> Status:
        return self.engine.status()

    def submit(self, flights: list[Flight]) -> None:
        for flight in flights:
            try:
                self.engine.submit(flight.request)
            except RequestError as error:
                raise Void("request", f"the engine refused a request: {error}") from None
            self.open[flight.request.id] = flight

    def poll(self) -> list[Flight]:
        if self.engine.idle:
            time.sleep(0.0005)
            return []
        outputs = self.engine.step()
        now = clock()
        finished = []
        for output in outputs:
            if flight := self.open.get(output.id):
                flight.receive(output.tokens, now)
                if output.finish_reason:
                    flight.finished, flight.error = True, output.error
                    finished.append(self.open.pop(output.id))
        return finished

    def cancel_all(self) -> None:
        for request_id in self.open:
            self.engine.cancel(request_id)
        self.open.clear()

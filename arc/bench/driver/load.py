"""Sending one cell's requests, and marking the window in which they are timed."""

import time
import uuid
from bisect import bisect_right
from collections.abc import Callable

from msgspec import structs

from arc.bench.cells import CLOSED_LOOP_ROUNDS, Measurement, arrivals
from arc.bench.driver.guards import Void
from arc.bench.driver.target import FIRST_DECODED, Flight, Target, clock
from arc.engine.status import Counters, Status

HEARTBEAT_SECONDS = 1.0
HTTP_STATUS_SECONDS = 0.25


class LoadGenerator:
    """Sends the requests of one task. After `run`, the timed window is (`start`, `end`]."""

    def __init__(self, target: Target, task: Measurement, heartbeat: Callable[[], None]) -> None:
        self.target, self.task, self.heartbeat = target, task, heartbeat
        self.flights = [Flight(request) for request in task.requests(target.vocab_size, uuid.uuid4().hex)]
        self.sent = self.finished = self.peak_pages = 0
        self.start = self.end = self.client_cpu_share = 0.0
        self.start_counters = self.end_counters = Counters()
        self.step_ends: list[float] = []  # in process only
        self.step_seconds: list[float] = []
        self._last_poll = self._last_heartbeat = self._last_status = self._last_progress = clock()
        self._steps_seen = 0

    def drain(self) -> Status | None:
        """Cancels every request, and waits for the engine to say that it is idle: a client cannot tell."""
        self.target.cancel_all()
        deadline = clock() + self.task.patience
        while (status := self.target.status()) and (not status.idle or status.cache.pages_used):
            if clock() > deadline:
                raise Void(
                    "drain",
                    f"after {self.task.patience:g} s the engine still has {status.running} requests running, "
                    f"{status.waiting} waiting and {status.cache.pages_used} pages in use",
                )
            self.target.poll()
            self._send_heartbeat()
        return status

    def run(self) -> None:
        status = self.target.status()
        self.start_counters = self.end_counters = status.counters if status else Counters()
        began, cpu_began = clock(), time.process_time()
        self._last_poll = self._last_progress = began
        if self.task.cell.mode == "decode":
            self._decode()
        elif self.task.cell.mode == "closed":
            self._closed_loop()
        elif self.task.cell.mode == "agent":
            self._converse()
        else:
            self._replay()
        self.client_cpu_share = (time.process_time() - cpu_began) / (clock() - began)
        # Another server counts a reply's tokens only at its end, and cannot say when it is idle again.
        while status is None and self.finished < self.sent:
            self._poll()

    def _decode(self) -> None:
        """Sends one batch, and times the steps in which all of it decodes."""
        self._send(len(self.flights))
        while not self.finished and not self._warm():
            self._poll()
        timed = not self.finished
        if timed:
            self.start_counters = self._counters()
        while not self.finished:
            self._poll()
        self.end_counters = self._counters()

        first_finish = min(flight.times[-1] for flight in self.flights if flight.finished and flight.times)
        starts = [flight.times[FIRST_DECODED] for flight in self.flights if flight.decoding]
        decoding = [time for time in starts if time <= first_finish]
        if len(decoding) < len(self.flights):
            raise Void(
                "offered-load",
                f"only {len(decoding)} of {len(self.flights)} sequences were decoding when the first "
                "finished; the cache or --max-seqs may be too small for this cell",
            )
        self.start = max(decoding)
        self.end = max(
            next((time for time in reversed(flight.times) if time < first_finish), 0.0)
            for flight in self.flights
        )
        if not timed or self.end <= self.start:
            raise Void("short-window", "a request finished before a step could be timed; raise --max-tokens")
        while self.task.to_the_end and self.finished < self.sent:
            self._poll()

    def _closed_loop(self) -> None:
        """Replaces each request as it finishes. The window holds whole rounds."""
        batch = self.task.cell.batch
        timed = self.flights[: batch * (CLOSED_LOOP_ROUNDS + 1)]

        def replace_finished() -> None:
            self._send(min(batch + self.finished, len(self.flights)))
            self._poll()

        replace_finished()
        while not self._warm():
            replace_finished()
        self.start_counters = self._counters()
        while not _all_decoding(timed):
            replace_finished()
        self.end_counters = self._counters()
        self.start, self.end = (max(f.times[FIRST_DECODED] for f in part) for part in (timed[:batch], timed))
        if self.end <= self.start:
            raise Void("offered-load", "one of the first requests waited while all the others were served")

    def _converse(self) -> None:
        """Sends each conversation's next turn as its last one ends: the history, the answer, and more."""
        batch = self.task.cell.batch
        next_turns = {
            id(flight): later for flight, later in zip(self.flights, self.flights[batch:], strict=False)
        }
        self.start = clock()
        self._send(batch)
        while self.finished < len(self.flights):
            for flight in self._poll():
                if later := next_turns.get(id(flight)):
                    history = flight.request.prompt + flight.tokens
                    prompt = history + later.request.prompt[len(history) :]
                    later.request = structs.replace(later.request, prompt=prompt)
                    self._submit([later])
        self.end_counters = self._counters()
        self.end = max(flight.times[-1] for flight in self.flights)

    def _replay(self) -> None:
        """Sends a trace, or a job, which is a trace whose requests all arrive at once."""
        due = [arrival.seconds for arrival in arrivals(self.task.cell, self.task.trace)]
        self.start = clock()
        while self.finished < len(self.flights):
            first, elapsed = self.sent, clock() - self.start
            self._send(bisect_right(due, elapsed))
            for index in range(first, self.sent):
                # Waiting for a step to end is part of a request's latency.
                self.flights[index].sent = self.start + due[index]
            self._poll()
        self.end_counters = self._counters()
        self.end = max(flight.times[-1] for flight in self.flights)

    def _warm(self) -> bool:
        first = self.flights[: self.task.cell.batch]
        if clock() - first[0].sent > self.task.warmup:
            count = sum(flight.decoding for flight in first)
            raise Void(
                "warm-up",
                f"it reached the --warmup cap of {self.task.warmup:g} s, "
                f"with {count} of {len(first)} sequences decoding",
            )
        return _all_decoding(first)

    def _send(self, up_to: int) -> None:
        if flights := self.flights[self.sent : up_to]:
            self._submit(flights)

    def _submit(self, flights: list[Flight]) -> None:
        now = clock()
        for flight in flights:
            flight.sent = now
        self.sent += len(flights)
        self.target.submit(flights)

    def _poll(self) -> list[Flight]:
        busy = self.finished < self.sent
        finished = self.target.poll()
        now = clock()
        if busy and self.target.in_process:
            self.step_ends.append(now)
            self.step_seconds.append(now - self._last_poll)
        self._last_poll = now
        self.finished += len(finished)
        for flight in finished:
            if flight.error or len(flight.tokens) != flight.request.max_tokens:
                short = f"it ended after {len(flight.tokens)} of {flight.request.max_tokens} tokens"
                raise Void("request", f"a request failed: {flight.error or short}")
        if self.target.in_process or now - self._last_status > HTTP_STATUS_SECONDS:
            steps = self._progress()
            if finished or not busy or steps != self._steps_seen:
                self._steps_seen, self._last_progress = steps, now
            elif now - self._last_progress > self.task.patience:
                raise Void("stall", f"requests are open, and no step has run for {self.task.patience:g} s")
        self._send_heartbeat()
        return finished

    def _counters(self) -> Counters:
        status = self.target.status()
        self._last_status = clock()
        if status is None:
            return Counters()
        self.peak_pages = max(self.peak_pages, status.cache.pages_used)
        return status.counters

    def _progress(self) -> int:
        """A number that grows while the engine works: its steps, or else the tokens that have come."""
        return self._counters().steps or sum(len(flight.tokens) for flight in self.flights)

    def _send_heartbeat(self) -> None:
        if clock() - self._last_heartbeat > HEARTBEAT_SECONDS:
            self.heartbeat()
            self._last_heartbeat = clock()


def _all_decoding(flights: list[Flight]) -> bool:
    # From the end, since the last to be sent is nearly always the last to start.
    return all(flight.decoding for flight in reversed(flights))

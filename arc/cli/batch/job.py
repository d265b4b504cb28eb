"""One run over a file of requests: resume, answer what is left, and sum up."""

import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import structlog

from arc.cli.batch.entries import Entry, Outcome, read_entries
from arc.cli.batch.results import ResultFile, result_line
from arc.cli.output import is_stdout, print_verbatim
from arc.config.origin import Origin
from arc.server.registry import find_responder
from arc.system.progress import progress_bar
from arc.system.signals import stopping_as_interrupts
from arc.types.errors import ArcError

log = structlog.get_logger()


class Backend(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def origin(self) -> Origin: ...

    def answer(self, entries: list[Entry]) -> Generator[tuple[Entry, Outcome], None, None]:
        """Yields each entry as it finishes. Raises only if it cannot go on with the others."""


@dataclass
class Summary:
    already_done: int
    failed: int = 0
    left: int = 0
    answered: int = 0
    cut_short: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def count(self, entry: Entry, outcome: Outcome) -> None:
        self.left -= 1
        if isinstance(outcome, Exception):
            self.failed += 1
            return
        self.answered += 1
        tally = find_responder(entry.url).tally(outcome)
        self.cut_short += tally.cut_short
        self.prompt_tokens += tally.prompt_tokens
        self.completion_tokens += tally.completion_tokens


def run_batch(backend: Backend, requests: Path, output: Path | None) -> None:
    entries = read_entries(requests)
    errors: dict[int, str] = {}  # by line
    with ExitStack() as stack:
        stack.enter_context(stopping_as_interrupts())
        file = stack.enter_context(ResultFile(output)) if output and not is_stdout(output) else None
        write = file.append if file else print_verbatim
        done = file.resume(entries, backend.model, lambda: backend.origin) if file else set()
        pending = [entry for entry in entries if entry not in done]
        log.info("requests", total=len(entries), already_done=len(done))
        origin = backend.origin if any(not entry.problem for entry in pending) else None

        summary, started = Summary(len(done), left=len(pending)), time.monotonic()
        stack.callback(
            lambda: log.info("summary", **asdict(summary), seconds=round(time.monotonic() - started))
        )
        advance = stack.enter_context(progress_bar("Requests", len(pending)))
        for entry, outcome in stack.enter_context(closing(_outcomes(backend, pending))):
            write(result_line(entry, outcome, origin))
            summary.count(entry, outcome)
            advance(1)
            if isinstance(outcome, Exception):
                errors[entry.line] = f"{requests}, line {entry.line}: {outcome}"
                log.error(errors[entry.line])
    if errors:
        raise ArcError(f"{len(errors)} of {len(entries)} requests failed; the first is {errors[min(errors)]}")


def _outcomes(backend: Backend, entries: list[Entry]) -> Generator[tuple[Entry, Outcome], None, None]:
    """The bad lines come first, so that they are known before a model has loaded."""
    yield from ((entry, entry.problem) for entry in entries if entry.problem)
    if sound := [entry for entry in entries if not entry.problem]:
        yield from backend.answer(sound)

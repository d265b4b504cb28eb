"""One run over a file of requests: resume, answer what is left, and sum up."""

import time
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

import structlog

from arc.cli.batch.entries import Entry, Outcome, read_entries
from arc.cli.batch.results import ResultFile, result_line
from arc.cli.output import is_stdout, print_verbatim
from arc.config.origin import Origin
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


def run_batch(backend: Backend, requests: Path, output: Path | None) -> None:
    entries = read_entries(requests)
    failed: list[int] = []
    counts = Counter(answered=0, cut_short=0, prompt_tokens=0, completion_tokens=0)
    with ExitStack() as stack:
        stack.enter_context(stopping_as_interrupts())
        file = stack.enter_context(ResultFile(output)) if output and not is_stdout(output) else None
        write = file.append if file else print_verbatim
        done = file.resume(entries, backend.model, lambda: backend.origin) if file else set()
        pending = [entry for entry in entries if entry not in done]
        log.info("requests", total=len(entries), already_done=len(done))
        origin = backend.origin if any(not entry.problem for entry in pending) else None

        started = time.monotonic()
        try:
            with (
                progress_bar("Requests", len(pending)) as advance,
                closing(_outcomes(backend, pending)) as each,
            ):
                for entry, outcome in each:
                    write(result_line(entry, outcome, origin))
                    advance(1)
                    if isinstance(outcome, Exception):
                        failed.append(entry.line)
                        log.error(f"{requests}, line {entry.line}: {outcome}")
                    else:
                        counts.update(
                            answered=1,
                            cut_short=any(
                                choice["finish_reason"] == "length" for choice in outcome["choices"]
                            ),
                            prompt_tokens=outcome["usage"]["prompt_tokens"],
                            completion_tokens=outcome["usage"]["completion_tokens"],
                        )
        finally:
            left = len(pending) - counts["answered"] - len(failed)
            seconds = round(time.monotonic() - started, 1)
            log.info(
                "summary", already_done=len(done), failed=len(failed), left=left, **counts, seconds=seconds
            )

    if failed:
        raise ArcError(
            f"{len(failed)} of {len(entries)} requests failed, the first on line {min(failed)} of "
            f"{requests}; the others have their results"
        )


def _outcomes(backend: Backend, entries: list[Entry]) -> Generator[tuple[Entry, Outcome], None, None]:
    """The bad lines come first, so that they are known before a model has loaded."""
    yield from ((entry, entry.problem) for entry in entries if entry.problem)
    if sound := [entry for entry in entries if not entry.problem]:
        yield from backend.answer(sound)

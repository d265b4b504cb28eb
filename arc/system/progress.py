"""Progress, on stderr: a bar on a terminal, and otherwise a log line now and then."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import structlog

LOG_SECONDS = 10.0
Advance = Callable[[int], None]


def progress_bar(description: str, total: int) -> AbstractContextManager[Advance]:
    """Yields a function that advances the bar. Any thread may call it."""
    if is_quiet():
        return nullcontext(lambda amount: None)
    return _drawn(description, total) if sys.stderr.isatty() else _logged(description, total)


def is_quiet() -> bool:
    """Whether only warnings and errors are logged."""
    return structlog.get_config()["wrapper_class"] is structlog.make_filtering_bound_logger(logging.WARNING)


@contextmanager
def _drawn(description: str, total: int) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    # rich would otherwise send what is printed meanwhile to stderr, results included.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)


@contextmanager
def _logged(description: str, total: int) -> Iterator[Advance]:
    amounts: list[int] = []
    over = threading.Event()

    def report() -> None:
        while not over.wait(LOG_SECONDS):
            done = sum(amounts)
            percent = 100 * done // max(total, 1)
            structlog.get_logger().info("progress", task=description, done=done, of=total, percent=percent)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield amounts.append
    finally:
        over.set()
        reporter.join()

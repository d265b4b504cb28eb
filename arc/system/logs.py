"""Logs go to stderr, so that stdout holds only results. A log that cannot be written harms nothing else."""

import atexit
import io
import logging
import os
import select
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict, Processor

from arc.system.messages import STDERR
from arc.system.textfile import printable

MAX_BACKLOG_BYTES = 4 << 20
PATIENCE_SECONDS = 1.0


class LossyOutput(io.RawIOBase):
    """Writes to a descriptor from a thread, and drops what it refuses or has not taken in time.

    O_NONBLOCK would need no thread, but would also apply to every other program that shares the terminal.
    """

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self.waits = True  # for each write, until one gets stuck: so a process can end with `os._exit`
        self._descriptor = descriptor
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write_for_ever, name="log", daemon=True)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        with self._changed:
            if self._writer.ident is None:
                self._writer.start()
                atexit.register(self.drain)
            if self._backlog_bytes >= MAX_BACKLOG_BYTES:
                self.dropped_lines += data.count(b"\n")
                return len(data)
            keeping_up = not self._backlog
            self._backlog.append(data)
            self._backlog_bytes += len(data)
            self._changed.notify_all()
            if self.waits and keeping_up:
                self.drain()
        return len(data)

    def drain(self) -> None:
        """Waits a short while for the backlog to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, PATIENCE_SECONDS)

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            unwritten = self._backlog[0]
            with suppress(OSError):  # a closed pipe or terminal, or a full disk
                while unwritten:
                    select.select([], [self._descriptor], [])  # another program may have set O_NONBLOCK
                    unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            with self._changed:
                self.dropped_lines += unwritten.count(b"\n")
                self._backlog_bytes -= len(self._backlog.popleft())
                self._changed.notify_all()


output = LossyOutput(STDERR)
_lossy_stderr = io.TextIOWrapper(output, errors="backslashreplace", line_buffering=True)  # type: ignore[type-var]


def _stderr() -> TextIO:
    """Where logs go now. A progress bar or a notebook may have replaced `sys.stderr`."""
    if sys.stderr is None:  # closed from the start, so its descriptor may now be a file's
        return io.StringIO()
    return _lossy_stderr if sys.stderr is sys.__stderr__ else sys.stderr


def guard_stderr() -> None:
    """Sends warnings, tracebacks and messages the way of the logs. For Arc's own processes."""
    sys.stderr = _stderr()


class _ReportDrops:
    """Adds the count of dropped lines to the first line after it has changed."""

    reported = 0

    def __call__(self, logger: object, method: str, event: EventDict) -> EventDict:
        if output.dropped_lines != self.reported:
            event["dropped_lines"] = self.reported = output.dropped_lines
        return event


def _escape_controls(logger: object, method: str, event: EventDict) -> EventDict:
    """Spells out unprintable characters, so that a user's text cannot steer a terminal or forge a line."""
    for key, value in event.items():
        if key in ("event", "exception"):
            event[key] = "\n  ".join(map(printable, str(value).split("\n")))
        elif isinstance(value, str):
            event[key] = printable(value)
    return event


def configure_logging(json: bool = False, level: int = logging.INFO) -> None:
    """Sets logs to one JSON object a line, or to text, which has colour only on a terminal."""
    renderers: list[Processor]
    if json:
        renderers = [structlog.processors.JSONRenderer(default=str)]
    else:
        renderers = [
            _escape_controls,
            structlog.dev.ConsoleRenderer(
                colors=_stderr().isatty() and not os.environ.get("NO_COLOR"),
                sort_keys=False,
                pad_level=False,
                # The richer formats print local variables, among them prompts and keys.
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso" if json else "%H:%M:%S", utc=json),
            structlog.processors.format_exc_info,
            _ReportDrops(),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *args: structlog.WriteLogger(_stderr()),
    )


def logs_json() -> bool:
    return isinstance(structlog.get_config()["processors"][-1], structlog.processors.JSONRenderer)

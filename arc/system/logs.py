"""Logs go to stderr, so that stdout holds only results."""

import logging
import os
import sys

import structlog
from structlog.typing import Processor


def configure_logging(json: bool = False, level: int = logging.INFO) -> None:
    """Sets logs to one JSON object a line, or to text, which has colour only on a terminal."""
    renderers: list[Processor]
    if json:
        renderers = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer(default=str)]
    else:
        renderers = [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
                sort_keys=False,
                pad_level=False,
                # The richer formats print local variables, among them prompts and keys.
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso" if json else "%H:%M:%S", utc=json),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # Looked up at each call, since a progress bar replaces sys.stderr while it shows.
        logger_factory=lambda *args: structlog.WriteLogger(sys.stderr),
    )


def logs_json() -> bool:
    return isinstance(structlog.get_config()["processors"][-1], structlog.processors.JSONRenderer)

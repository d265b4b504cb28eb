"""How the processes that hold an engine take signals."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def leave_signals_to_the_server() -> None:
    """Ignores SIGINT and SIGTERM. The server gets them too, drains, and then ends this process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def end_with_parent(parent: int | None = None) -> None:
    """Has this process killed when its parent ends, which frees the GPU even from a hung kernel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent not in (None, os.getppid()):  # it ended before that call
        os._exit(1)


@contextmanager
def noting_interrupts(then_raise: bool = False) -> Iterator[threading.Event]:
    """Yields an event that Ctrl-C sets: an exception in the middle of a step would break the engine."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # which alone is interrupted
        yield event
        return
    previous = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)
    if then_raise and event.is_set():
        signal.raise_signal(signal.SIGINT)


@contextmanager
def stopping_as_interrupts() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, unless they are ignored, as under nohup."""
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in stops:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in stops:
            signal.signal(each, signal.SIG_DFL)

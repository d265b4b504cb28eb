"""The standard streams, in whatever state a script has left them."""

import fcntl
import io
import os
import sys
import termios
from typing import Any

from arc.types.errors import ArcError


class _Stdout(io.FileIO):
    failed = False

    def write(self, data: Any) -> int:
        if self.failed:  # or the flush at exit would report it again
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self.failed = True
            raise ArcError(f"cannot write to stdout: {error.strerror}") from None


def guard_streams() -> None:
    """Makes a stdout that is full or closed raise ArcError, whoever writes to it."""
    if sys.stdout is not sys.__stdout__:
        return  # the caller's own
    # A closed stream's number would go to the next file that is opened. Writes to this stdout still fail.
    if sys.stdin is None:
        sys.stdin = _reopened(0, os.O_RDONLY, "r")
    stdout = sys.stdout or _reopened(1, os.O_RDONLY, "w")
    if sys.stderr is None:
        sys.stderr = _reopened(2, os.O_WRONLY, "w")
    buffer = io.BufferedWriter(_Stdout(1, "w", closefd=False))
    sys.stdout = io.TextIOWrapper(buffer, stdout.encoding, stdout.errors, line_buffering=True)


def _reopened(descriptor: int, access: int, mode: str) -> Any:
    os.dup2(os.open(os.devnull, access), descriptor)
    os.set_inheritable(descriptor, True)
    return open(descriptor, mode, encoding="utf-8", closefd=False)


def input_is_waiting() -> bool:
    """Whether a pipe or a file on stdin holds unread bytes. Reads none of them."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except OSError:  # such as /dev/null
        return False

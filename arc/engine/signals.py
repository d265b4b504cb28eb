"""How the processes behind a server end."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def leave_signals_to_the_server() -> None:
    """A signal to the whole process group is for the server, which drains and then ends the others."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def end_with_parent() -> None:
    """However the parent ends, the GPU is freed, even from inside a kernel that never returns."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

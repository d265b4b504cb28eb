"""What /proc shows of other processes."""

import os
from contextlib import suppress
from pathlib import Path

_LISTENING = "0A"


def start_time(pid: int) -> float | None:
    """When a process started, in seconds after the boot; None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, ticks = fields[0], int(fields[19])
    # A dead child stays a zombie until its shell collects it, and signal 0 would still find it.
    return None if state in b"ZX" else ticks / os.sysconf("SC_CLK_TCK")


def listeners(port: int) -> set[int]:
    """The processes that listen on a TCP port. Those of other users and containers cannot be seen."""
    sockets = set()
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, address, _, state, *rest = line.split()
            if state == _LISTENING and address.endswith(f":{port:04X}"):
                sockets.add(f"socket:[{rest[5]}]")
    return {int(name) for name in os.listdir("/proc") if name.isdecimal() and sockets & _open_files(name)}


def _open_files(pid: str) -> set[str]:
    found = set()
    with suppress(OSError):
        for link in Path("/proc", pid, "fd").iterdir():
            with suppress(OSError):  # closed meanwhile
                found.add(os.readlink(link))
    return found

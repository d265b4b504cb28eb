"""Facts about the CPU."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path


def cpu_name() -> str:
    name = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name}, {os.cpu_count()} cores"


def host_memory_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # the file says "max" where there is no limit
            sizes.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(sizes)

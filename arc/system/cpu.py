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

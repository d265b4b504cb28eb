import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "docs" / "quickstart.sh"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def quickstart(folder, port, *arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PORT": str(port), "BATCH": "2"}
    return subprocess.run(
        [SCRIPT, *arguments], cwd=folder, env=env, capture_output=True, text=True, timeout=600
    )


def test_the_script_starts_asks_benchmarks_and_stops(talker, tmp_path, port):
    result = quickstart(tmp_path, port, "-m", talker)
    # On a busy machine the benchmark may rightly distrust its own timings, which is status 3.
    assert result.returncode in (0, 3), result.stderr
    assert json.loads(result.stdout.partition("\n")[0])["usage"]["completion_tokens"] > 0
    assert json.loads((tmp_path / "bench.json").read_text())["cells"]
    assert "stopped" in (tmp_path / "server.log").read_text()


def test_the_script_shows_why_a_server_died(tmp_path, port):
    result = quickstart(tmp_path, port, "-m", "./missing")
    assert result.returncode == 1 and "./missing does not exist" in result.stderr

"""Plugins that were written for the release are found by their entry points, and give the right answers."""

import hashlib
import json
import subprocess
import sys

from tests.released.support import HERE, arc, environment

SITE = HERE / "site"


def test_the_example_is_as_it_was_released():
    source = b"".join(path.read_bytes() for path in sorted((SITE / "arc_qwen2").glob("*.py")))
    assert (
        hashlib.sha256(source).hexdigest()
        == "d62917e93ed49f2d6dc333916d8ab94acdb145915a557d5601ca418faef53dae"
    )


def test_both_are_listed():
    listed = {plugin["name"]: plugin for plugin in json.loads(arc("plugins --json", PYTHONPATH=str(SITE)))}
    assert listed["qwen2"]["model_types"] == ["qwen2"]
    assert listed["released_moe"]["flags"] == ["ARC_RELEASED_MOE"]


def test_both_run(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    (tmp_path / "data").symlink_to(HERE / "data")
    (tmp_path / "test_cases.py").write_bytes((HERE / "plugin_cases.py").read_bytes())
    cases = ["-k", "test_qwen2_ or test_moe_ or test_ragged_batch"]
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'tmp'}", *cases]
    env = environment(PYTHONPATH=str(SITE), PYTEST_ADDOPTS="")
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]

"""install.sh, with a real virtual environment but stand-ins for pip and the driver."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = """
import os, pathlib, sys
if sys.argv[1] == "install":
    with open(os.environ["PIP_CALLS"], "a") as calls:
        print(*sys.argv[2:], file=calls)
    print("chatter")
    arc = pathlib.Path(sys.executable).with_name("arc")
    arc.write_text('#!/bin/sh\\nprintf "%s|" "$PWD" "$@"')
    arc.chmod(0o755)
"""


class Machine:
    """Its own python3 is in a virtual environment, as on many rented images."""

    def __init__(self, folder):
        self.folder = folder
        self.clone = folder / "my clone"
        self.clone.mkdir()
        for name in ("install.sh", "pyproject.toml"):
            shutil.copy(ROOT / name, self.clone)
        for venv in (folder / "image", self.clone / ".venv"):
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        (folder / "pip.py").write_text(PIP)
        self.tool("df", "echo; echo disk 0 0 99999")
        self.tool("nvidia-smi", "exit 1")

    def tool(self, name, script):
        path = self.folder / "image" / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def driver(self, cuda, capability="9.0"):
        self.tool("nvidia-smi", f'[ $# = 0 ] && echo "| CUDA Version: {cuda} |" || echo {capability}')

    def torch(self, version, cuda):
        package = next(self.folder.glob("image/lib/*/site-packages")) / "torch"
        package.mkdir()
        (package / "__init__.py").touch()
        (package / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")

    def install(self, *arguments):
        calls = self.folder / "calls"
        calls.write_text("")
        path = f"{self.folder}/image/bin:{os.environ['PATH']}"
        env = {"PATH": path, "PYTHONPATH": self.folder, "PIP_CALLS": calls, "CC": "sh"}
        command = [self.clone / "install.sh", *arguments]
        result = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        return result, calls.read_text()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_it_reuses_torch_installs_once_and_passes_its_arguments_on(machine):
    machine.driver("13.0")
    machine.torch("2.11.0+cu130", "13.0")
    first, calls = machine.install("run", "two words")
    assert first.stdout == f"{machine.folder}|run|two words|", first.stderr
    assert "--editable" in calls and "torch==" not in calls
    subprocess.run([machine.clone / ".venv/bin/python", "-c", "import torch"], check=True)
    again, calls = machine.install("flags")
    assert (again.returncode, again.stderr, calls) == (0, "", "")


@pytest.mark.parametrize(
    ("driver", "installed", "wanted"),
    [
        (None, ("2.9.1", None), "torch==2.13.0\n"),
        (("13.0",), ("2.13.0+cpu", None), "torch==2.13.0\n"),
        (("12.4",), ("2.13.0", "13.0"), "/cu126\n"),
        (("12.8", "10.0"), ("2.8.0", "12.8"), "/cu128\n"),
        (("12.8", "12.0"), ("2.13.0+cu126", "12.6"), "/cu128\n"),
        (("13.0", "10.0"), ("2.13.0+cu126", "12.6"), "torch==2.13.0\n"),
    ],
)
def test_it_picks_a_torch_that_the_driver_can_run(machine, driver, installed, wanted):
    if driver:
        machine.driver(*driver)
    machine.torch(*installed)
    result, calls = machine.install()
    assert result.returncode == 0 and wanted in calls, result.stderr
    if "--index-url" in calls:
        assert calls.index("pip>=24") < calls.index("--index-url")


def test_it_checks_for_the_header_that_triton_compiles_against(machine):
    machine.driver("13.0")
    (machine.folder / "sitecustomize.py").write_text(
        "import sysconfig; sysconfig.get_path = lambda *_: '/no/python3.11'"
    )
    result, calls = machine.install()
    assert (result.returncode, calls) == (1, "") and "install python3.11-dev" in result.stderr


def test_it_checks_the_driver_and_the_disk_first(machine):
    machine.tool("df", "echo; echo disk 0 0 100")
    result, calls = machine.install("serve")
    assert (result.returncode, calls) == (1, "") and "only 100 MB" in result.stderr
    machine.driver("11.8")
    assert "driver 525" in machine.install("serve")[0].stderr


SAMPLE_TESTS = """
import os, signal, subprocess, sys
import pytest, torch

def test_one_thread():
    assert torch.get_num_threads() == 1 and os.environ["OMP_NUM_THREADS"] == "1"

def test_ctrl_c_reaches_a_child():
    child = subprocess.run([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGINT)"])
    assert child.returncode == -signal.SIGINT

@pytest.mark.gpu
def test_on_the_gpu():
    pass
"""


def test_the_test_command_shares_out_the_files_even_as_a_background_job(machine):
    (machine.folder / "pytest.py").write_text("import sys; print(*sys.argv[1:])")
    arguments = machine.install("--test", "-p", "tests.conftest")[0].stdout.split()
    for name in "ab":
        (machine.clone / f"test_{name}.py").write_text(SAMPLE_TESTS)
    two_cores = {"PYTEST_XDIST_AUTO_NUM_WORKERS": "2", "OMP_NUM_THREADS": "2"}
    output = subprocess.run(
        ["bash", "-c", '"$@" & wait', "-", sys.executable, "-m", "pytest", *arguments, "."],
        cwd=machine.clone,
        env=os.environ | two_cores | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    ).stdout

    ran = re.findall(r"\[(gw\d)\] \[\d/6\] (?:PASSED|SKIPPED) (\S+)::(\w+)", output)
    shares = {(worker, "gpu" if test == "test_on_the_gpu" else file) for worker, file, test in ran}
    assert len(ran) == 6 and {worker for worker, _ in shares} == {"gw0", "gw1"}, output
    assert sorted(share for _, share in shares) == ["gpu", "test_a.py", "test_b.py"], output

"""Reruns the kernel tests in processes of their own, since Triton picks its mode when it is imported."""

import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import arc.kernels
import arc_plugins
from arc.kernels.dispatch import Op
from tests.kernels.conftest import TARGET, called

# sm_86 has the instructions of sm_80, and less shared memory. docs/testing.md has the command for every GPU.
TARGETS = os.environ.get("KERNEL_TARGETS", "interpreter,sm_86,sm_90").split(",")
HERE = Path(__file__).parent
NOT_RERUN = {"test_compare.py", "test_compiling.py", Path(__file__).name}
FILES = sorted({path.name for path in HERE.glob("test_*.py")} - NOT_RERUN)
# A process runs one file. The slowest file is cut further, by expressions for -k that together select it all.
CUTS = {"test_kernels.py": ["a_cache and turboquant", "a_cache and not turboquant", "not a_cache"]}
PARTS = [
    pytest.param(file, cut, id=f"{file} {cut}".strip()) for file in FILES for cut in CUTS.get(file, [""])
]


def rerun(target, *arguments):
    environ = os.environ | {"KERNEL_TARGET": target, "TRITON_INTERPRET": str(int(target == "interpreter"))}
    environ.pop("PYTEST_ADDOPTS", None)  # one process, whatever the run around it uses
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", *arguments]
    result = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


@pytest.mark.skipif(bool(TARGET), reason="this is the rerun")
@pytest.mark.parametrize(("file", "cut"), PARTS)
@pytest.mark.parametrize("target", TARGETS)
def test_kernels(target, file, cut):
    rerun(target, HERE / file, "-k", cut)


@pytest.mark.skipif(bool(TARGET), reason="this is the rerun")
@pytest.mark.parametrize("target", ["sm_89", "sm_100", "sm_120"])
def test_shared_memory_on_other_gpus(target):
    rerun(target, HERE / "test_shared_memory.py")


@pytest.mark.skipif(bool(TARGET), reason="this is the rerun")
def test_every_operation_has_a_test():
    """No process above sees all of the files, so one more runs them all, quickly, on the references alone."""
    rerun("reference", *(HERE / file for file in FILES), f"{__file__}::test_every_operation_was_called")


@pytest.mark.skipif(TARGET != "reference", reason="needs the other kernel tests to have run in this process")
def test_every_operation_was_called():
    found = (pkgutil.walk_packages(p.__path__, f"{p.__name__}.") for p in (arc.kernels, arc_plugins))
    modules = [importlib.import_module(module.name) for package in found for module in package]
    ops = {op for module in modules for op in vars(module).values() if isinstance(op, Op)}
    assert ops
    assert not [op.launch.__name__ for op in ops - called]

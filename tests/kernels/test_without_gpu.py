"""Reruns the kernel tests in a process of their own, since Triton picks its mode when it is imported."""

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
from tests.kernels.conftest import TARGET, checked


@pytest.mark.skipif(bool(TARGET), reason="this is the rerun")
@pytest.mark.parametrize("target", ["interpreter", "sm_80", "sm_90"])
def test_kernels(target):
    environ = os.environ | {"KERNEL_TARGET": target, "TRITON_INTERPRET": str(int(target == "interpreter"))}
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent)]
    result = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-8000:]


@pytest.mark.skipif(not TARGET, reason="needs the other kernel tests to have run in this process")
def test_every_operation_was_checked():
    found = (pkgutil.walk_packages(p.__path__, f"{p.__name__}.") for p in (arc.kernels, arc_plugins))
    modules = [importlib.import_module(module.name) for package in found for module in package]
    assert {op for module in modules for op in vars(module).values() if isinstance(op, Op)} <= checked

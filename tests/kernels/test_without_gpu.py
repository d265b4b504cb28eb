"""Reruns the kernel tests in a process of their own, since Triton picks its mode when it is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", ["interpreter", "sm_80", "sm_90"])
def test_kernels(target):
    environ = os.environ | {"KERNEL_TARGET": target, "TRITON_INTERPRET": str(int(target == "interpreter"))}
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("test_kernels.py"))]
    result = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-8000:]

"""Compiling the slowest kernels side by side, where a first step would wait for each in turn."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import triton
from triton.runtime.cache import triton_key

_dry = ContextVar("dry", default=False)


class SlowToCompile:
    """Marks a kernel that a dry run only compiles. It must write only floats or codes, and no index."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self.kernel.run, grid=grid, warmup=_dry.get())


@contextmanager
def hashing_compiler() -> Iterator[None]:
    """Meanwhile hashes Triton's own 400 MB, as it must before it can find any kernel in its cache."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(triton_key)
        yield


@contextmanager
def compiling_after(dry_run: Callable[[], None]) -> Iterator[None]:
    """Compiles in threads the `SlowToCompile` kernels that `dry_run` meets, and waits for them on leaving.

    Since those do not run, all that `dry_run` computes is noise.
    """
    # A new thread's current GPU is the first, whichever this process uses.
    on_this_gpu = partial(torch.cuda.set_device, torch.cuda.current_device())
    with (
        ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=on_this_gpu) as threads,
        triton.AsyncCompileMode(threads),
    ):
        token = _dry.set(True)
        try:
            dry_run()
        finally:
            _dry.reset(token)
        yield

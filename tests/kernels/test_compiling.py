import threading

import pytest
import torch
import triton
import triton.language as tl

from arc.kernels.compiling import SlowToCompile, compiling_after


@pytest.mark.gpu
def test_a_dry_run_compiles_in_threads_and_runs_nothing(monkeypatch):
    @SlowToCompile
    @triton.jit
    def fill(Out, VALUE: tl.constexpr):
        tl.store(Out, VALUE)

    compilers = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **_: compilers.append(threading.current_thread())
    )
    out = torch.zeros(1, device="cuda")
    with compiling_after(lambda: [fill[(1,)](out, value) for value in (1.0, 2.0)]):
        assert out.item() == 0
        fill[(1,)](out, 1.0)
        assert out.item() == 1
    fill[(1,)](out, 2.0)
    assert out.item() == 2
    assert len(compilers) == 2 and threading.current_thread() not in compilers

"""The search for a trellis's codes. The `device` fixture compares every call with its reference."""

import pytest
import torch

from arc.kernels.formats.trellis import run_levels
from arc.kernels.formats.viterbi import advance, carries_of, nearest_codes, retrace
from tests.kernels.conftest import on_gpu_only


@pytest.mark.parametrize("bits", [2, 3])
def test_the_best_state_joins_the_carries_that_it_was_given(device, bits):
    costs, targets = torch.rand(3, carries_of(bits), device=device), torch.randn(3, 4, device=device).half()
    costs[0, 1:] = torch.inf  # as at the start of a ring
    leaving = advance(costs, targets, bits).argmin(1)
    states = retrace(costs, targets, leaving, bits)
    assert torch.equal(states // (2**16 // carries_of(bits)), leaving) and states[0] % carries_of(bits) == 0


@pytest.mark.parametrize(("bits", "most"), [on_gpu_only(2, 0.29), on_gpu_only(3, 0.15)])
def test_whole_runs(device, bits, most):
    runs = torch.randn(200, 64, device=device)
    assert (run_levels(nearest_codes(runs, bits), bits) - runs).norm() < most * runs.norm()

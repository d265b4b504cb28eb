"""Gemma 4's kernel against its reference, which the `device` fixture does on every call."""

import pytest
import torch

from arc_plugins.gemma4.sandwich import sandwich


@pytest.mark.parametrize("scaled", [False, True])
def test_sandwich(device, half, scaled):
    x, stream = 3 * torch.randn(2, 3, 5376, device=device).to(half)
    post_norm, pre_norm = torch.randn(2, 5376, device=device).to(half)
    _, total = sandwich(x, post_norm, stream, x.new_full([1], 0.5) if scaled else None, pre_norm, 1e-6)
    assert total.float().std().item() == pytest.approx(10**0.5 / (1 + scaled), rel=0.05)

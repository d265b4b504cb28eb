"""Qwen3.5's kernels against their references, which the `device` fixture does on every call."""

import pytest
import torch

from arc.kernels.attention.gate import gate_heads
from arc.kernels.attention.heads import Heads, Writes, finish_heads


@pytest.fixture
def random(device, half):
    return lambda *shape: torch.randn(*shape, device=device).to(half)


def test_gated_heads_of_which_a_quarter_turns(device, random):
    qkv, cos_sin = random(3, 2 * 6 + 4, 256), torch.randn(3, 32, 2, device=device)
    heads = Heads(qkv, cos_sin, random(256).float(), random(256).float(), 1e-6, gated=True)
    queries = finish_heads(heads, Writes(0 * random(3, 2, 2, 256), torch.arange(3, device=device))).exact
    assert gate_heads(queries, qkv).shape == (3, 6, 256)

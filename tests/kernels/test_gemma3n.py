"""Gemma 3n's kernels against their references, which the `device` fixture does on every call."""

import pytest
import torch

from arc.kernels.attention.heads import Heads, Writes, finish_heads
from arc.kernels.gemm.gelu import gelu_gate
from arc_plugins.gemma3n.altup import Normed, Router, correct, join, match_norms, predict
from tests.kernels.conftest import on_gpu_only


@pytest.fixture
def random(device, half):
    return lambda *shape: torch.randn(*shape, device=device).to(half)


@pytest.mark.parametrize("width", [96, on_gpu_only(2048)])
def test_a_layers_small_steps(random, width):
    def normed():
        return Normed(3 * random(3, width), random(width))

    def router(count):
        return Router(random(width), random(4, width) * width**0.5, random(count, 4))

    streams, x = predict(random(3, 4, width), normed(), router(16), random(width), 1e-6)
    joined, _ = join(streams, x, normed(), normed(), random(width), 1e-6)
    streams, _ = correct(streams, joined, normed(), router(4), random(width), 1e-6)
    assert predict(streams, None, router(16), random(width), 1e-6)[0].shape == (3, 4, width)


@pytest.mark.parametrize("width", [1100, on_gpu_only(16384)])
def test_sparsity_leaves_one_gate_in_twenty(random, width):
    gate, up = (random(3, 2 * width) + 1).chunk(2, 1)
    dense, sparse = (gelu_gate(gate, up, cutoff).ne(0).float().mean() for cutoff in (None, 1.6449))
    assert 0.03 < sparse < 0.07 < 0.9 < dense


@pytest.mark.parametrize("queries_only", [False, True])
def test_normed_values_and_heads_that_are_only_queries(device, random, queries_only):
    qkv, cos_sin = 3 * random(3, 4 if queries_only else 8, 64), torch.randn(3, 32, 2, device=device)
    heads = Heads(qkv, cos_sin, random(64), None if queries_only else random(64), 1e-6, True, queries_only)
    cache = Writes(0 * random(3, 2, 2, 64), torch.arange(3, device=device))
    assert finish_heads(heads, cache).exact.shape == (3, 4, 64)
    assert cache.storage[:, :, 1].float().square().mean().item() == pytest.approx(1 - queries_only, abs=0.01)


def test_matching_norms(device, half):
    streams = (torch.randn(3, 4, 96, device=device) * torch.arange(1, 5, device=device)[:, None]).to(half)
    norms = match_norms(streams).float().norm(dim=2)
    torch.testing.assert_close(norms, streams[:, :1].float().norm(dim=2).expand(-1, 4), rtol=0.01, atol=0)

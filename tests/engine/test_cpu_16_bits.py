"""`--dtype bfloat16` and `float16` on the CPU, with and without 16-bit arithmetic."""

import pytest
import torch

from arc.kernels.gemm import cpu
from arc.testing.conformance import AGREE, LONG_PROMPTS
from arc.testing.harness import distributions, engine_for, held_bytes, kl


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_stay_in_16_bits_and_widening_them_changes_little(tiny_qwen3, monkeypatch, dtype):
    exact, narrow = engine_for(tiny_qwen3), engine_for(tiny_qwen3, dtype=dtype, prefix_cache_n=0)
    assert 2 * held_bytes(narrow.model) == held_bytes(exact.model)
    expected, seen, linear = distributions(exact, LONG_PROMPTS, 1, False), set(), cpu.F.linear
    monkeypatch.setattr(cpu, "WIDENED_ROWS", 100)
    monkeypatch.setattr(cpu.F, "linear", lambda x, weight: seen.add(weight.dtype) or linear(x, weight))
    for fast in (True, False):
        monkeypatch.setattr(cpu, "has_fast_product", lambda _, fast=fast: fast)
        assert 0 < kl(expected, distributions(narrow, LONG_PROMPTS, 1, False)) < AGREE
        assert (torch.float32 in seen) != fast

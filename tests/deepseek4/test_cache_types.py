"""Rounded rows, at V4's real width."""

from dataclasses import replace

import pytest
import torch

from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.testing.harness import distributions, kl, prompts_of, requests_for
from tests.deepseek4.support import FLASH, read_config, v4_engine, write_with_transformers


@pytest.fixture(scope="module")
def wide_v4(tmp_path_factory):
    return write_with_transformers(
        tmp_path_factory.mktemp("wide-v4"), head_dim=512, qk_rope_head_dim=64, index_head_dim=128
    )


@pytest.mark.parametrize(
    ("name", "size", "least", "most"),
    [
        ("auto", 2048, 0, 0),
        ("f8e4m3", 584, 0.015, 0.03),
        ("turboquant", 260, 0.08, 0.105),
        ("turboquant-3", 196, 0.16, 0.2),
    ],
)
def test_a_row_s_size_and_error(name, size, least, most):
    stream = read_config(FLASH).streams(0)[0]
    settings = CacheSettings(CACHE_TYPES[name], 128, 4)
    [rows] = Cache([stream], None, settings, 1, 128, 0, torch.float32, torch.device("cpu")).stores.values()
    x = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 2, 64)[:, None]
    x[:, 7] *= 10
    pages = rows.pages[0]
    pages[:64] = rows.encode(x)
    back = rows.from_basis(rows.gather(pages, torch.arange(65)))
    assert pages.shape[1] == size and not back[64].any()
    assert least <= ((back[:64] - x).norm(dim=1) / x.norm(dim=1)).mean() <= most
    if name == "f8e4m3":
        assert torch.equal(back[:64, 448:], x[:, 448:].bfloat16().float())


def test_divergence_from_the_unrounded_cache(wide_v4):
    """docs/measurements/v4-cache-types.json quotes what this prints."""
    prompts, divergences = prompts_of((300, 200, 260)), {}
    reference = distributions(v4_engine(wide_v4), prompts, 1)
    for name in ("f8e4m3", "turboquant", "turboquant-3"):
        divergences[name] = kl(reference, distributions(v4_engine(wide_v4, pa_cache_type=name), prompts, 1))
    print(f"KL against auto over {len(reference)} tokens: {divergences}")
    assert 0 < divergences["f8e4m3"] < divergences["turboquant"] < divergences["turboquant-3"] < 0.3


@pytest.mark.parametrize("name", ["f8e4m3", "turboquant"])
def test_decoding_and_prefix_hits_read_what_prefill_does(tiny_v4, name):
    (prompt,) = prompts_of([140])
    whole = distributions(v4_engine(tiny_v4, pa_cache_type=name), [prompt], 130, as_decoding=False)
    engine = v4_engine(tiny_v4, pa_cache_type=name)
    engine.generate(requests_for([prompt[:129]], 1))
    engine.scheduler.policy = replace(engine.scheduler.policy, step_tokens=1)
    assert kl(whole, distributions(engine, [prompt], 130)) < 2e-3
    counters = engine.status().counters
    assert counters.prefix_hit_tokens == 128 and counters.partial_chunks == 11

"""V4's kernels against their references, which the `device` fixture does on every call."""

import pytest
import torch

from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.cache.stores.ring import RingStore
from arc.cache.stores.vectors import VectorStore
from arc.layers.norm import RMSNorm
from arc_plugins.deepseek4.attention import Attention
from arc_plugins.deepseek4.hyper import Collapse, HyperConnection
from arc_plugins.deepseek4.indexer import choose_entries
from arc_plugins.deepseek4.moe import Router
from arc_plugins.deepseek4.rotary import Norm, apply_rope, apply_rope_fp8
from tests.batches import batch_of
from tests.deepseek4.support import FLASH, TINY, randomise, read_config, stores_of
from tests.kernels.conftest import TARGET, needs_fp8_arithmetic, on_gpu_only

SMALL = TINY | {"sliding_window": 40, "hidden_size": 160, "head_dim": 128}
# The interpreter checks small shapes; the real ones are compiled without a GPU, and run on one.
CONFIG = SMALL if TARGET in ("interpreter", "reference") else FLASH | {"quantization_config": None}


def made(kind, *arguments, device, dtype):
    torch.set_default_dtype(dtype)
    try:
        module = kind(*arguments).requires_grad_(False)
    finally:
        torch.set_default_dtype(torch.float32)
    randomise(module.state_dict())
    return module.to(device)


@pytest.mark.parametrize("tokens", [3, on_gpu_only(300)])
def test_hyper_connections(device, half, tokens):
    config = read_config(CONFIG)
    around, head = (made(kind, config, device=device, dtype=half) for kind in (HyperConnection, Collapse))
    norm = made(RMSNorm, config.hidden_size, 1e-6, device=device, dtype=half)
    streams = 3 * torch.randn(tokens, 4, config.hidden_size, device=device).to(half)
    assert head.collapse(around(streams, norm, torch.sin), norm)[0].shape == (tokens, config.hidden_size)


@pytest.mark.parametrize("hashed", [False, True])
def test_router(device, half, hashed):
    config = read_config(CONFIG | {"vocab_size": 50, "num_experts_per_tok": 3, "n_routed_experts": 200})
    router = made(Router, config, hashed, device=device, dtype=half)
    x = (torch.randn(4, config.hidden_size) * torch.tensor([[1], [1], [9], [30]])).to(device, half)
    _, weights = router(x, torch.tensor([3, 49, 0, 7], dtype=torch.int32, device=device))
    torch.testing.assert_close(weights.sum(1), torch.full((4,), 1.5, device=device))


@pytest.mark.parametrize("shape", [(3, 256), (3, 8, 128), on_gpu_only((300, 64, 512))])
def test_rope_that_rounds_to_fp8(device, half, shape):
    needs_fp8_arithmetic("w8a8_blocks")
    x, angles = torch.randn(shape, device=device).to(half), torch.rand(shape[0], 32, device=device)
    cos_sin = torch.stack([angles.cos(), angles.sin()], -1)
    rounded, exact = (op(x, cos_sin, Norm(1e-6), True) for op in (apply_rope_fp8, apply_rope))
    assert 0.01 < (rounded.widen() - exact.flatten(1)).norm() / exact.float().norm() < 0.04


@pytest.mark.parametrize("top", [8, on_gpu_only(512)])
def test_choosing_entries(device, top):
    """Among few, among just enough, past one block, with many ties, and among equals."""
    counts = torch.tensor([0, top - 1, top, top + 1, 2500, 2500, 700], device=device)
    scores = torch.randn(len(counts), 2512, device=device)
    scores[-2], scores[-1] = (scores[-2] * 2).round() - 20, 0
    chosen = choose_entries(scores, 4 * counts - 1, top)
    assert (chosen >= 0).sum(1).tolist() == counts.clamp_max(top).tolist()


@pytest.mark.parametrize(
    ("ratio", "cache_type", "lengths"),
    [
        (4, "auto", (127, 2, 250)),
        (128, "f8e4m3", (255,)),
        (0, "turboquant-3", (45,)),
        *(on_gpu_only(r, c, (5000, 127, 1)) for r in (0, 4, 128) for c in ("auto", "f8e4m3", "turboquant")),
    ],
)
def test_an_attention_layer(device, half, ratio, cache_type, lengths):
    """On a cache of noise: verifying two tokens a row beside a padding row, and then beside a chunk too."""
    config, rows, pages = read_config(CONFIG), len(lengths) + 1, max(lengths) // 128 + 2
    layer, streams = made(Attention, config, ratio, 0, device=device, dtype=half), config.streams(ratio)
    settings = CacheSettings(CACHE_TYPES[cache_type], 128, 2, 2)
    cache = Cache(streams, None, settings, rows, pages * 128, 0, half, device)
    cache.allocate([rows * pages] * len(cache.windows))
    cache.tables[:, :rows] = torch.randperm(rows * pages, device=device).view(rows, pages)
    for store in stores_of(cache, VectorStore):
        noise = torch.randn(store.pages.shape[1] - 2, store.layout.dim, device=device)
        store.pages[:, :-2] = torch.cat([store.encode(part) for part in noise.split(64)])
    for ring in stores_of(cache, RingStore):
        ring.row_state[:, :-2].normal_()

    positions = torch.tensor([[n, n + 1] for n in lengths] + [[-1, -1]], device=device)
    ends = [9] if TARGET else [30, 200]
    for chunks in [[], *([(rows - 1, 0, end)] for end in ends)][ratio != 4 and bool(TARGET) :]:
        batch = batch_of(cache, [*range(len(lengths)), rows], positions, chunks)
        x = torch.randn(len(batch.rows), config.hidden_size, device=device).to(half)
        assert layer(x, batch)[batch.positions >= 0].isfinite().all()

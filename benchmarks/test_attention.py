"""Decode attention at Qwen3-8B's shapes, beside FlashInfer's BF16 kernel if that is installed.

Arc's time also covers the head norms, RoPE, the cache write and the merge; FlashInfer's does not.
"""

import pytest
import torch

from arc.cache.batch import Batch
from arc.cache.inputs import Decodes
from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.kernels.attention.heads import Heads
from arc.types.stream import Stream

LAYERS, PAGE, HEADS, KV_HEADS, DIM = 16, 64, 32, 8, 128
pytestmark = pytest.mark.parametrize(
    ("batch", "context"),
    [
        pytest.param(batch, context, marks=pytest.mark.benchmark(group=f"attention, {batch} x {context}"))
        for batch, context in [(1, 32768), (8, 1024), (32, 8192), (128, 2048)]
    ],
)


@pytest.mark.parametrize("cache_type", ["turboquant", "f8e4m3", "auto"])
def test_arc(time_layers, device, batch, context, cache_type):
    stream, half = Stream(query_heads=HEADS, kv_heads=KV_HEADS, head_dim=DIM), torch.bfloat16
    settings, balance = (
        CacheSettings(CACHE_TYPES[cache_type], PAGE, 2),
        torch.ones(KV_HEADS, DIM, device=device),
    )
    cache = Cache([stream] * LAYERS, lambda _: balance, settings, batch, context, 1, half, device)
    cache.allocate([cache.tables.numel()])
    cache.tables.copy_(torch.randperm(cache.tables.numel()).view_as(cache.tables))
    store = cache.stores[stream]
    for tensor in (store.pages, getattr(store, "rings", store.scratch)):
        tensor.view(torch.uint8).random_(64)  # as the high byte of any float, these are finite

    rows, gain = torch.arange(batch, device=device), torch.ones(DIM, dtype=half, device=device)
    step = Batch(cache, Decodes(rows, torch.full_like(rows, context - 1)[:, None], rows * 0), None)
    qkv = torch.randn(batch, HEADS + 2 * KV_HEADS, DIM, dtype=half, device=device)
    heads = Heads(qkv, torch.rand(batch, DIM // 2, 2, device=device), gain, gain, 1e-6)
    time_layers(lambda layer: step.attend(layer, heads, DIM**-0.5), LAYERS)


def test_flashinfer(time_layers, device, batch, context):
    flashinfer, half, pages = pytest.importorskip("flashinfer"), torch.bfloat16, context // PAGE
    cache = torch.randn(LAYERS, batch * pages, 2, PAGE, KV_HEADS, DIM, dtype=half, device=device)
    workspace = torch.zeros(256 * 2**20, dtype=torch.uint8, device=device)
    kernel = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "NHD", use_tensor_cores=True, backend="fa2"
    )
    tables = (torch.arange(batch + 1) * pages, torch.randperm(batch * pages), torch.full((batch,), PAGE))
    kernel.plan(*(x.to(device, torch.int32) for x in tables), HEADS, KV_HEADS, DIM, PAGE, q_data_type=half)
    queries = torch.randn(batch, HEADS, DIM, dtype=half, device=device)
    time_layers(lambda layer: kernel.run(queries, cache[layer]), LAYERS)

"""The kernels as block drafters and grammars use them."""

import pytest
import torch

from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.cache.writer import Writer
from arc.kernels.sampling.masks import apply_masks
from arc.types.stream import Stream
from tests.batches import batch_of
from tests.kernels.test_kernels import poison, random_heads


def test_masks(device):
    logits, index = torch.zeros(4, 5003, device=device), torch.tensor([3, 1], device=device)
    words = torch.randint(-(2**31), 2**31, (2, 157), dtype=torch.int32, device=device)
    apply_masks(logits, index, words)
    allowed = [bool(words[0, token // 32].item() >> token % 32 & 1) for token in range(5003)]
    assert logits[3].isfinite().tolist() == allowed and not logits[::2].any()


@pytest.mark.parametrize("cache_type", ["turboquant", "auto"])
def test_context_without_queries_and_a_block_that_sees_itself(device, half, cache_type):
    stream = Stream(query_heads=8, kv_heads=2, head_dim=128, drafter=True, causal=False)
    settings = CacheSettings(CACHE_TYPES[cache_type], 64, half.itemsize, rollback=7)
    cache = Cache([stream], lambda _: torch.ones(2, 128, device=device), settings, 1, 256, 512, half, device)
    cache.allocate([cache.tables.numel()])
    cache.tables.copy_(torch.arange(cache.tables.numel()).view_as(cache.tables))
    poison(cache.stores[stream].pages)

    def decoding(start, count):
        positions = torch.arange(start, start + count, device=device)[None]
        return batch_of(cache, [0], positions, drafter=True, last_prompt=187)

    for batch in (batch_of(cache, chunks=[(0, 0, 188)], drafter=True), decoding(188, 2)):
        heads = random_heads(len(batch.rows), stream, half, device)
        Writer(cache, batch.tokens).write(
            0, heads._replace(qkv=heads.qkv[:, 8:].contiguous(), query_norm=None)
        )
    heads = random_heads(8, stream, half, device)
    heads.qkv[-1, -2:] = 1000  # the last row's values, which are past a page's end
    assert decoding(190, 8).attend(0, heads, 0.01)[0].min() > 1

"""The kernels that take the most shared memory, at real shapes. They are only compiled, which checks it.

V4's are compiled at their real shapes by `test_deepseek4`.
"""

import pytest
import torch

from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.cache.stores.turboquant import HEAD_DIMS
from arc.kernels.dispatch import Op
from arc.kernels.gemm.linear import linear
from arc.kernels.gemm.quant_linear import quant_linear
from arc.kernels.moe.experts import Mixture, run_experts
from arc.types.layouts import BITS
from arc.types.stream import Stream
from tests.batches import batch_of
from tests.kernels.conftest import EVERY_SHAPE, SHARED_BYTES, TARGET, needs_fp8_arithmetic
from tests.kernels.test_gemm import random_matrix
from tests.kernels.test_kernels import random_heads

pytestmark = pytest.mark.skipif(TARGET not in SHARED_BYTES, reason="nothing is compiled")
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def without_references(monkeypatch):
    monkeypatch.setattr(Op, "__call__", lambda op, *args, **kwargs: op.launch(*args, **kwargs))


@pytest.mark.parametrize("cache_type", ["turboquant", "auto", "f8e4m3"] if EVERY_SHAPE else ["auto"])
@pytest.mark.parametrize("dim", HEAD_DIMS if EVERY_SHAPE else [128])
def test_attention_with_the_deepest_drafts(cache_type, dim):
    stream = Stream(query_heads=32, kv_heads=4, head_dim=dim)
    page = 64 if 4 * 64 * dim <= SHARED_BYTES[TARGET] else 32  # as start-up chooses
    settings = CacheSettings(CACHE_TYPES[cache_type], page, 2, rollback=17)
    cache = Cache([stream], lambda _: torch.ones(4, dim), settings, 2, 512, 1024, HALF, torch.device("cpu"))
    for fed in (16, 17):  # only an even number is shared out in full tiles
        batch = batch_of(cache, [0], torch.arange(fed)[None], [(1, 0, 200)])
        batch.attend(0, random_heads(len(batch.rows), stream, HALF, "cpu"), 1.0)


@pytest.mark.skipif(not EVERY_SHAPE, reason="slow")
@pytest.mark.parametrize("layout", [None, *BITS])
def test_products(layout):
    needs_fp8_arithmetic(layout)
    wide, deep = (random_matrix(*shape, layout, HALF, "cpu") for shape in [(9216, 4096), (4096, 2048)])
    for tokens in (1, 32, 64, 128, 256, 2048):
        for matrix in () if wide.rotated else (wide, deep):
            x = torch.empty(tokens, matrix.inputs, dtype=HALF)
            quant_linear(x, matrix, matrix is wide) if layout else linear(x, matrix.weight, matrix is wide)
    mixture = Mixture(wide.part(0, 4096), deep, None, torch.zeros(1, dtype=torch.int8), ranks=8)
    for tokens in (1, 8, 32, 64, 200, 2048):
        x, chosen = torch.empty(tokens, 4096, dtype=HALF), torch.zeros(tokens, 2, dtype=torch.long)
        run_experts(x, chosen, chosen.float(), mixture)

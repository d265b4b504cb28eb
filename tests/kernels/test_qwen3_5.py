"""Qwen3.5's kernels against their references, which the `device` fixture does on every call."""

import pytest
import torch

from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.kernels.attention.gate import gate_heads
from arc.kernels.attention.heads import Heads, Writes, finish_heads
from arc.kernels.delta.layer import DeltaInputs
from arc.types.step import Admission, Snapshot, Step
from arc.types.stream import Recurrence, Stream
from arc_plugins.qwen3_5.moe import gate_shared
from tests.batches import batch_of
from tests.kernels.conftest import KERNELS_RUN, SHARED_BYTES, TARGET

SMALL = Recurrence(key_heads=1, value_heads=2, key_dim=32, value_dim=16)
REAL = Recurrence(key_heads=16, value_heads=48, key_dim=128, value_dim=128)
SHAPES = [SMALL, REAL] if TARGET is None else [REAL] if TARGET in SHARED_BYTES else [SMALL]


class Layer:
    """A recurrent layer that forgets slowly, whose inputs at a position are the same in every row."""

    def __init__(self, shape, device, dtype):
        stream = Stream(row="state", head_dim=shape.value_dim, recurrence=shape)
        settings = CacheSettings(CACHE_TYPES["auto"], 32, dtype.itemsize, rollback=2)
        self.cache, self.device = Cache([stream], None, settings, 3, 128, 1, dtype, device), device
        self.cache.allocate([1], snapshots=2)
        self.store, heads, values = (
            self.cache.stores[stream],
            shape.value_heads,
            shape.value_heads * shape.value_dim,
        )
        channels = 2 * shape.key_heads * shape.key_dim + values
        sizes = [
            (80, channels + values),
            (80, 2 * heads),
            (4, channels),
            (heads,),
            (heads,),
            (shape.value_dim,),
        ]
        self.inputs = DeltaInputs(*(torch.randn(size, device=device).to(dtype) for size in sizes), 1e-6)
        self.inputs = self.inputs._replace(
            a_log=self.inputs.a_log.float() - 4, dt_bias=self.inputs.dt_bias.float()
        )

    def admit(self, *rows, restores=()):
        """Each row is (its number, its cached tokens, all its tokens)."""
        admissions = [Admission(None, row, [0] * length, cached, length) for row, cached, length in rows]
        self.store.begin_step(Step(admissions=admissions, restores=restores), None)

    def run(self, rows=(), positions=(), chunks=(), saves=(), wrong=()):
        """Feeds a padded step. The tokens at the `wrong` places are drafts that will be rejected."""
        self.store.begin_step(Step(saves=saves), None)
        positions = torch.tensor([list(each) for each in positions], device=self.device)
        batch = batch_of(self.cache, rows, positions, chunks, padded=True)
        qkvz, ba = self.inputs.qkvz[batch.positions], self.inputs.ba[batch.positions]
        qkvz[list(wrong)] *= -1
        return batch.state(0).advance(self.inputs._replace(qkvz=qkvz, ba=ba))


@pytest.fixture
def random(device, half):
    return lambda *shape: torch.randn(*shape, device=device).to(half)


def test_gated_heads_of_which_a_quarter_turns(device, random):
    qkv, cos_sin = random(3, 2 * 6 + 4, 256), torch.randn(3, 32, 2, device=device)
    heads = Heads(qkv, cos_sin, random(256).float(), random(256).float(), 1e-6, gated=True)
    queries = finish_heads(heads, Writes(0 * random(3, 2, 2, 256), torch.arange(3, device=device))).exact
    assert gate_heads(queries, qkv).shape == (3, 6, 256)


def test_the_shared_expert_s_gate(random):
    assert gate_shared(random(3, 96), random(3, 96), random(1, 96) / 8).shape == (3, 96)


@pytest.fixture(params=SHAPES, ids=lambda shape: f"{shape.value_heads} heads")
def layer(request, device, half):
    return Layer(request.param, device, half)


def test_chunks_snapshots_drafts_and_replays(layer):
    layer.admit((0, 0, 70), (1, 0, 7))
    layer.run(chunks=[(0, 0, 64), (1, 0, 2)], saves=[Snapshot(0, 32, 1)])
    layer.admit((2, 32, 33), restores=[Snapshot(2, 32, 1)])
    layer.run([1], [range(2, 7)], chunks=[(0, 64, 70), (2, 32, 33)])
    layer.run([0, 3, 2], [range(70, 73), [-1] * 3, range(33, 36)])
    out = layer.run([0, 3, 2], [range(73, 76), [-1] * 3, range(34, 37)])
    assert out[:3].all() and not out[3:6].any()


@pytest.mark.skipif(not KERNELS_RUN, reason="no kernel runs")
def test_neither_cuts_nor_drafts_nor_a_snapshot_change_a_bit(layer):
    layer.admit((0, 0, 66), (1, 0, 66))
    whole = layer.run(chunks=[(0, 0, 66)], saves=[Snapshot(0, 64, 0)])[:66]
    cut = [layer.run(chunks=[(1, start, end)])[: end - start] for start, end in [(0, 32), (32, 66)]]
    assert torch.equal(whole, torch.cat(cut))
    layer.admit((2, 64, 70), restores=[Snapshot(2, 64, 0)])
    assert torch.equal(whole[64:], layer.run(chunks=[(2, 64, 66)])[:2])

    plain = torch.cat([layer.run([0], [[position]]) for position in range(66, 70)])
    drafted = [layer.run([1], [range(66, 69)], wrong=[2])[:2], layer.run([1], [range(68, 71)])[:2]]
    replayed = layer.run([2], [range(66, 70)], chunks=[(0, 0, 1)])[:4]
    assert torch.equal(plain, torch.cat(drafted)) and torch.equal(plain, replayed)

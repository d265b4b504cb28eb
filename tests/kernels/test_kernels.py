"""Each kernel against its reference: the `device` fixture compares the two on every call."""

from itertools import pairwise

import pytest
import torch

from arc.cache.manager import Cache
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.kernels.attention.decode_dense import TILE, dense_attention
from arc.kernels.attention.decode_packed import PackedLayer, packed_attention
from arc.kernels.attention.decode_plan import Cuts, Reads, plan_splits
from arc.kernels.attention.heads import Heads, Writes, finish_heads
from arc.kernels.attention.prefill import prefill_attention
from arc.kernels.attention.prefill_far import FAR
from arc.kernels.attention.prefill_plan import Contexts, prefill_tiling
from arc.kernels.gemm.linear import linear
from arc.kernels.kv_quant.pages import PageJobs, pack_pages
from arc.kernels.norm import add_rms_norm
from arc.kernels.sampling.logprobs import score_tokens
from arc.kernels.sampling.lookup import look_up
from arc.kernels.sampling.sample import sample
from arc.types.layouts import PageLayout
from arc.types.step import NOT_FINITE
from arc.types.stream import Stream
from tests.batches import batch_of
from tests.kernels.conftest import KERNELS_RUN, TARGET, on_gpu_only


def random_heads(tokens, stream, dtype, device, normed=True):
    qkv = torch.randn(tokens, stream.query_heads + 2 * stream.kv_heads, stream.head_dim, device=device)
    qkv[:, stream.query_heads : -stream.kv_heads] += 1  # keys share a mean, as real ones do
    angles = torch.rand(tokens, stream.head_dim // 2, device=device)
    norms = (1.3 + 0.2 * torch.randn(2, stream.head_dim, device=device)).to(dtype) if normed else (None, None)
    return Heads(qkv.to(dtype), torch.stack([angles.cos(), angles.sin()], -1), *norms, 1e-6)


def poison(tensor):
    tensor.fill_(255 if tensor.dtype == torch.uint8 else torch.nan)


@pytest.mark.parametrize(
    ("cache_type", "dim", "group", "page", "window", "dtype"),
    [
        ("turboquant", 128, 4, 64, None, None),
        ("turboquant-aggressive", 64, 3, 32, 100, None),
        ("auto", 128, 4, 64, None, None),
        ("f8e4m3", 48, 1, 16, 100, None),
        *(
            on_gpu_only(cache_type, dim, group, 64, None, None)
            for cache_type in CACHE_TYPES
            for dim, group in [(64, 7), (128, 16), (256, 4)]
        ),
        *(on_gpu_only(cache_type, 512, 8, 64, None, None) for cache_type in ("turboquant", "auto", "f8e4m3")),
        on_gpu_only("turboquant", 128, 1, 32, None, torch.float16),
        on_gpu_only("turboquant", 256, 16, 32, 200, None),
        on_gpu_only("turboquant", 64, 2, 64, None, torch.float32),
        on_gpu_only("auto", 256, 2, 4, 9, torch.float32),
    ],
)
def test_a_cache_through_prefill_and_decoding(device, half, cache_type, dim, group, page, window, dtype):
    stream, dtype = Stream(query_heads=2 * group, kv_heads=2, head_dim=dim, window=window), dtype or half
    settings = CacheSettings(CACHE_TYPES[cache_type], page, dtype.itemsize)
    cache = Cache(
        [stream] * 2,
        lambda _: torch.rand(2, dim, device=device) + 0.5,
        settings,
        3,
        512,
        1024,
        dtype,
        device,
    )
    cache.allocate([cache.tables.numel()])
    cache.tables.copy_(torch.randperm(cache.tables.numel()).view_as(cache.tables))
    store = cache.stores[stream]
    for tensor in (store.pages, store.scratch, getattr(store, "rings", store.scratch)):
        poison(tensor)
    lengths = [0, 0, 0, -1]  # the last row is padding

    def step(decoding, chunks, padded=False):
        rows = torch.tensor(decoding, dtype=torch.long, device=device)
        before = rows.new_tensor(lengths)[rows]
        spans = [(row, lengths[row], lengths[row] + size) for row, size in chunks.items()]
        batch = batch_of(cache, decoding, before[:, None], spans, padded, last_prompt=317)
        for layer in range(2 if TARGET is None else 1):
            out = batch.attend(
                layer, random_heads(len(batch.rows), stream, dtype, device, window is None), dim**-0.5
            )
            assert out[batch.positions >= 0].isfinite().all()
        if TARGET and cache_type.startswith("turboquant"):
            store.rings[1] = store.rings[0]  # the layer that was skipped to save time
        if decoding:
            cache.commit(rows, before, before + 1)
        for row, size in (dict.fromkeys(decoding, 1) | chunks).items():
            lengths[row] += size * (row < 3)

    step([], {1: 201, 2: 63})
    step([2, 0], {1: 114})
    step([], {1: 3}, padded=True)
    for _ in range(3):  # row 1 fills a page, and its window moves past another
        step([0, 1, 2, 3], {})
    assert lengths == [4, 321, 67, -1]


def test_a_lone_sequence_with_more_drafts_than_a_program_takes(device, half):
    stream = Stream(query_heads=32, kv_heads=2, head_dim=64)
    settings = CacheSettings(CACHE_TYPES["auto"], 64, 2, rollback=4)
    cache = Cache([stream], None, settings, 2, 64, 64, half, device)
    cache.stores[stream].pages.normal_()
    batch = batch_of(cache, [1], torch.arange(4, device=device)[None] + 9)
    ((_, plan),) = cache.stores[stream].plan_launches(batch.tokens.decodes)
    assert plan.reads.rows.tolist() == [1, 1] and plan.reads.rows.is_contiguous()
    assert batch.attend(0, random_heads(4, stream, half, device), 0.125).isfinite().all()


@pytest.mark.skipif(TARGET not in (None, "sm_90"), reason="only Hopper has a kernel for far queries")
@pytest.mark.parametrize(
    ("page", "group", "dtype"),
    [(None, 4, torch.bfloat16), (64, 4, torch.bfloat16), on_gpu_only(32, 7, torch.float16)],
)
def test_a_prompts_queries_have_the_same_bits_wherever_its_chunks_end(device, page, group, dtype):
    length = FAR + 200
    queries = torch.randn(length, 2 * group, 128, device=device, dtype=dtype)
    scratch = torch.randn(2 * length + 128, 2, 2, 128, device=device, dtype=dtype)
    poison(scratch[2 * length if page else length :])
    size = prefill_tiling(128, group, dtype).queries

    def contexts(*edges):
        spans = [(a, b - a, a, 0, length if page else 0) for a, b in pairwise(edges)]
        tiles = [(i, tile) for i, span in enumerate(spans) for tile in range(-(-span[1] // size))]
        return Contexts(*(torch.tensor(x, device=device) for x in (spans, tiles)), None, page, length)

    whole, cut = (contexts(0, *edges, length) for edges in ((), (37, FAR - 99, FAR - 9, FAR + 70)))
    result = prefill_attention(queries, scratch, whole, 0.09)
    if KERNELS_RUN:
        assert torch.equal(result, prefill_attention(queries, scratch, cut, 0.09))
        expected = prefill_attention.reference(queries, scratch, whole, 0.09)
        assert (result - expected)[FAR:].norm() < 0.01 * expected[FAR:].norm()


def two_sequences_of_three_queries(device, half, packed):
    """Their reads, and a function from the splits to their attention."""
    stream, layout, ring = Stream(query_heads=4, kv_heads=2, head_dim=64), PageLayout.of(32, 64, 4, 4), 67
    exact = torch.randn(2 * 160, 2, 2, 64, device=device).to(half)
    table = torch.arange(12, dtype=torch.int32, device=device).view(2, 6)
    rows, positions = (
        table.new_tensor([1, 0]).long(),
        table.new_tensor([[126, 127, 128], [62, 63, 64]]).long(),
    )
    ends = (positions // 32 - 1) * 32 if packed else positions + 1
    reads = Reads(rows, positions, torch.zeros_like(positions), ends)
    gains = torch.ones(2, 2, 64, device=device)
    nowhere = Writes(exact, torch.full((6,), -1, device=device))
    queries = finish_heads(random_heads(6, stream, half, device), nowhere, gains=gains)
    if packed:
        pages = torch.zeros(12, 2, layout.size, dtype=torch.uint8, device=device)
        jobs = PageJobs(*rows.new_tensor([[0, 1, 1, 1], [0, 0, 32, 64], [0, 160, 160, 160]]), 160)
        pack_pages(pages[None], exact[None], gains[None], table, jobs, layout)
        layer = PackedLayer(pages, exact, gains, table, ring, layout)
        return reads, lambda splits: packed_attention(queries, layer, reads, splits, 0.125)
    return reads, lambda splits: dense_attention(queries.exact, exact, table % 10, 32, reads, splits, 0.125)


@pytest.mark.parametrize("packed", [True, False])
def test_several_queries_of_a_sequence_each_see_their_own_window(device, half, packed):
    reads, attend = two_sequences_of_three_queries(device, half, packed)
    out = attend(plan_splits(reads, Cuts.of(32 if packed else TILE, 160, device, 256)))
    assert out.abs().amax(-1).all()


@pytest.mark.parametrize("packed", [True, False])
def test_a_program_that_claims_several_splits_gives_the_same_bits(device, half, packed, monkeypatch):
    reads, attend = two_sequences_of_three_queries(device, half, packed)
    tiles = torch.arange(4, dtype=torch.int32, device=device)
    splits = plan_splits(reads, Cuts(32 if packed else TILE, edges=tiles, owners=tiles[:-1]))
    assert splits.ranges[:, 1].sum() >= 4
    a_program_each = attend(splits)
    module = "decode_packed" if packed else "decode_dense"
    monkeypatch.setattr(f"arc.kernels.attention.{module}.PROGRAMS", 2)  # one for each KV head
    for _ in range(2):  # the second launch needs the claims to have been reset
        assert torch.equal(attend(splits), a_program_each)


@pytest.mark.parametrize("shortest", [128, 256])
def test_splits_cover_each_sequence_and_are_cut_at_the_same_positions(device, shortest):
    ends = torch.tensor([[70000], [0], [64], [65], [3000]], device=device)
    cuts = Cuts.of(64, 70000, device, shortest)
    assert cuts.edges[1] == shortest // 64
    splits = plan_splits(Reads(torch.arange(5, device=device), ends - 1, ends // 10, ends), cuts)
    for sequence, (first, count) in enumerate(splits.ranges.tolist()):
        spans = splits.work[first : first + count, 2:].tolist()
        tiles = [tile for low, high in spans for tile in range(low, high)]
        assert tiles == list(range(int(ends[sequence]) // 640, -(-int(ends[sequence]) // 64)))
        assert {low for low, _ in spans[1:]} <= set(cuts.edges.tolist())


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("tokens", "rows", "width"),
    [
        (3, 128, 192),
        (70, 192, 64),
        (20, 64, 2048),
        *(on_gpu_only(n, *shape) for n in (1, 32, 64) for shape in [(4096, 12288), (24576, 4096)]),
    ],
)
def test_linear(device, half, tokens, rows, width, gated):
    x, weight = (
        torch.randn(tokens, width, device=device),
        torch.randn(rows, width, device=device) / width**0.5,
    )
    assert linear(x.to(half), weight.to(half), gated).shape == (tokens, rows // (1 + gated))


@pytest.mark.parametrize("width", [576, 4096])
def test_norm(device, half, width):
    x, residual = torch.randn(2, 5, width, device=device).to(half)
    weight = torch.randn(width, device=device).to(half)
    assert not torch.equal(add_rms_norm(x, residual, weight, 1e-6)[0], add_rms_norm(x, None, weight, 1e-6)[0])


@pytest.mark.parametrize(
    ("vocab", "wide"), [(9000, True), on_gpu_only(151936, False), on_gpu_only(512, False)]
)
def test_sampling(device, half, vocab, wide):
    settings = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (0.7, 20, 1, 0),
        (1, 0, 0.5, 0),
        (2, 50, 0.8, 0),
        (1.5, 0, 1, 0.05),
    ]
    settings += [(1, 1, 1, 0), (1, 0, 1e-30, 0), (1, 2**30, 0.95, 0.01), (1e-5, 5, 0.9, 1)]
    settings = torch.tensor(settings * (1 if TARGET else 8), device=device)
    logits = 2 * torch.randn(len(settings), vocab, device=device)
    logits[:, ::3] = -torch.inf
    logits, rows = logits if wide else logits.to(half), torch.randperm(len(settings), device=device)
    seeds = torch.randint(-(2**63), 2**63 - 1, rows.shape, device=device)
    chosen = sample(logits, rows, settings, seeds, rows + 5)
    assert (chosen % 3).all()
    assert (chosen != logits.argmax(-1)).any()


def test_logits_that_are_not_finite_draw_no_token(device):
    logits = torch.randn(8, 9000, device=device)
    logits[0::4, 8999], logits[1::4, 5], logits[2::4] = torch.nan, torch.inf, -torch.inf
    settings = torch.tensor([(0.0, 0, 1, 0)] * 4 + [(1, 5, 0.9, 0)] * 4, device=device)
    rows = torch.arange(8, device=device)
    assert (sample(logits, rows, settings, rows, rows) == NOT_FINITE).tolist() == [
        True,
        True,
        True,
        False,
    ] * 2


def test_scores_rank_equal_logits_by_their_ids(device, half):
    logits = (3 * torch.randn(3, 9001, device=device)).round().to(half)
    scores = score_tokens(logits, torch.tensor([5, 9000, 0], device=device), 6)
    assert torch.equal(scores.top_tokens.long(), logits.argsort(descending=True, stable=True)[:, :6])
    assert (scores.top.diff() == 0).any()
    assert score_tokens(logits, scores.top_tokens[:, 0], 0).chosen.tolist() == scores.top[:, 0].tolist()


def test_prompt_lookup(device):
    tokens = torch.randint(4, (5, 5000), dtype=torch.int32, device=device)
    tokens[1, :9] = tokens.new_tensor([7, 8, 9, 5, 9, 6, 7, 8, 9])
    tokens[2, :3] = tokens.new_tensor([5, 6, 6])
    rows, lengths = tokens.new_tensor([[1, 2, 0, 3, 4], [4900, 8, 2, 0, -1]]).long()
    assert look_up(tokens, rows, lengths, 3)[:2].tolist() == [[5, 9, 6], [6, 6, 6]]

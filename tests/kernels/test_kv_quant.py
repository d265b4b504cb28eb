"""Round trips through the quantised caches, in which each kernel reads what the one before it wrote."""

import pytest
import torch

from arc.kernels.attention.decode_dense import TILE, dense_attention
from arc.kernels.attention.decode_packed import PackedLayer, packed_attention
from arc.kernels.attention.decode_plan import Cuts, Reads, plan_splits
from arc.kernels.attention.heads import Heads, Writes, finish_heads
from arc.kernels.attention.softmax import attention_reference
from arc.kernels.kv_quant.page_format import SINKS, encode
from arc.kernels.kv_quant.pages import PageJobs, pack_pages, unpack_pages
from arc.kernels.kv_quant.vectors import gather_packed, pack_vectors
from arc.types.layouts import PageLayout
from tests.kernels.compare import assert_close
from tests.kernels.conftest import KERNELS_RUN

PAGE, DIM = 32, 64
LAYOUT = PageLayout.of(PAGE, DIM, 4, 3)


def two_pages(device, dtype):
    """The arguments of `pack_pages`, for one layer and one row whose head page is page 2."""
    exact = torch.randn(1, 2 * PAGE, 2, 2, DIM, device=device)
    exact[..., 0, :] += 1  # keys share a mean, as real ones do
    pages = torch.full((1, 4, 2, LAYOUT.size), 255, dtype=torch.uint8, device=device)
    gains = torch.randn(1, 2, 2, DIM, device=device).sign()
    table = torch.tensor([[2, 3, 0]], dtype=torch.int32, device=device)
    jobs = PageJobs(*torch.tensor([[0, 0], [0, PAGE], [0, 0]], device=device), 2 * PAGE)
    return pages, exact.to(dtype), gains, table, jobs, LAYOUT


def unrotated_heads(tokens, device, dtype):
    """Two query heads for each of two KV heads, with a RoPE that changes nothing."""
    cos_sin = torch.tensor([1.0, 0.0], device=device).repeat(tokens, DIM // 2, 1)
    return Heads(torch.randn(tokens, 8, DIM, device=device).to(dtype), cos_sin)


def one_query(position, paged, device):
    """Row 0 reads everything up to `position`, of which pages hold the first `paged` tokens."""
    zero = torch.zeros(1, 1, dtype=torch.long, device=device)
    return Reads(zero[0], zero + position, zero, zero + paged)


def exact_attention(queries, kv):
    return attention_reference(queries, kv, kv.new_ones(1, len(kv), dtype=torch.bool), DIM**-0.5)


def test_unpacking_gives_back_what_was_packed(device, half):
    pages, exact, gains, table, jobs, layout = two_pages(device, half)
    pack_pages(pages, exact, gains, table, jobs, layout)
    back = torch.full_like(exact[0], torch.nan)
    unpack_pages(pages[0], back, gains[0], table, jobs, layout)
    assert torch.equal(back[:SINKS], exact[0, :SINKS])
    # Lloyd-Max's error is 10% at 4 bits and 19% at 3. The keys' mean, half of their energy, has nearly none.
    assert_close(back[:, :, 0], exact[0, :, :, 0], 0.08, "keys")
    assert_close(back[:, :, 1], exact[0, :, :, 1], 0.2, "values")


@pytest.mark.parametrize("programs", [1, 2, 5])
def test_fewer_programs_than_jobs_unpack_every_page(device, half, programs, monkeypatch):
    monkeypatch.setattr("arc.kernels.kv_quant.pages.UNPACKING_PROGRAMS", 2 * programs)  # for two heads
    pages, exact, gains, table, jobs, layout = two_pages(device, half)
    pack_pages(pages, exact, gains, table, jobs, layout)
    rows, firsts, bases = torch.tensor([[0] * 5, [0, PAGE, PAGE, -1, -1], [0, 0, PAGE, 0, 0]], device=device)
    back = exact.new_full((3 * PAGE, 2, 2, DIM), torch.nan)
    unpack_pages(pages[0], back, gains[0], table, PageJobs(rows, firsts, bases, 2 * PAGE), layout)
    assert back.isfinite().all() and torch.equal(back[PAGE : 2 * PAGE], back[2 * PAGE :])


@pytest.mark.skipif(not KERNELS_RUN, reason="slow to compile")
def test_unpacking_rotates_the_widest_heads_back(device, half):
    layout, dim = PageLayout.of(PAGE, 512, 4, 4), 512
    exact, gains = torch.randn(PAGE, 1, 2, dim, device=device).to(half), torch.ones(1, 2, dim, device=device)
    pages = encode(exact, 0, gains, layout)[None]
    table = torch.zeros(1, 3, dtype=torch.int32, device=device)
    back, jobs = torch.zeros_like(exact), PageJobs(*torch.tensor([[0], [PAGE], [0]], device=device), PAGE)
    unpack_pages(pages, back, gains, table, jobs, layout)
    assert_close(back, exact, 0.11, "keys and values")


def test_attention_over_packed_pages_is_near_the_exact_one(device, half):
    pages, exact, gains, table, jobs, layout = two_pages(device, half)
    pack_pages(pages, exact, gains, table, jobs, layout)
    ring = torch.full_like(exact[0, :PAGE], torch.nan)
    reads, heads = one_query(2 * PAGE, 2 * PAGE, device), unrotated_heads(1, device, half)
    queries = finish_heads(heads, Writes(ring, reads.rows), gains=gains[0])
    layer = PackedLayer(pages[0], ring, gains[0], table, len(ring), layout)
    out = packed_attention(
        queries, layer, reads, plan_splits(reads, Cuts.of(PAGE, 99, device, 256)), DIM**-0.5
    )
    assert_close(out, exact_attention(heads.qkv[:, :4], torch.cat([exact[0], ring[:1]])), 0.3, "attention")


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 0.01), (True, 0.06)])
def test_attention_reads_the_slots_that_were_written(device, half, fp8, tolerance):
    heads, reads = unrotated_heads(8, device, half), one_query(7, 8, device)
    pages = torch.zeros(2 * PAGE, 2, 2, DIM, dtype=torch.uint8 if fp8 else half, device=device)
    table = torch.tensor([[1, 0]], dtype=torch.int32, device=device)
    queries = finish_heads(heads, Writes(pages, PAGE + torch.arange(8, device=device))).exact[-1:]
    out = dense_attention(
        queries, pages, table, PAGE, reads, plan_splits(reads, Cuts.of(TILE, 99, device, 256)), DIM**-0.5
    )
    kv = torch.stack([heads.qkv[:, 4:6], heads.qkv[:, 6:]], 2)
    assert_close(out, exact_attention(heads.qkv[-1:, :4], kv), tolerance, "attention")


@pytest.mark.parametrize("bits", [3, 4])
def test_packed_vectors(device, half, bits):
    x = (torch.randn(6, 512, device=device) * torch.logspace(-2, 1, 6, device=device)[:, None]).to(half)
    x[4] = 0
    slots = torch.tensor([[5, 0, 3, 3, -2], [1, 2, -1, 4, 0]], device=device)
    back = gather_packed(pack_vectors(x, bits), slots, bits, half).float()
    assert ((back - x[slots]).norm(dim=2) <= {3: 0.23, 4: 0.14}[bits] * x[slots].float().norm(dim=2)).all()

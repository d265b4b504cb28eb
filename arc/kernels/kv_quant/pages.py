"""Packing full pages from exact slots, and unpacking them into scratch for a prefill chunk.

`pages` is [pages, kv_heads, bytes]. `gains` [kv_heads, 2, dim] multiplies keys and values before the
rotation: random signs, and for keys their balance against the queries. Column 0 of a row of the page
table is the head page, which holds the sinks; the page of position p is in column 1 + p // page size.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import keys_at
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import kernel_for
from arc.kernels.gemm.tiling import MULTIPROCESSORS
from arc.kernels.kv_quant import codes, page_format
from arc.kernels.kv_quant.page_format import decode, encode, sinks_of
from arc.types.layouts import PageLayout

SINKS = tl.constexpr(page_format.SINKS)
UNPACKING_PROGRAMS = 3 * MULTIPROCESSORS  # one wave, at a head size of 128


class PageJobs(NamedTuple):
    """Pages of sequences, whose exact tokens lie in the slots `base + position % period`."""

    rows: Tensor
    firsts: Tensor  # the page's first position; negative where there is nothing to do
    bases: Tensor
    period: int


def pack_pages_reference(
    pages: Tensor, exact: Tensor, gains: Tensor, table: Tensor, jobs: PageJobs, layout: PageLayout
) -> None:
    """Packs the jobs' pages. `pages`, `exact` and `gains` lead with a layer axis: one launch serves all."""
    for row, first, base in zip(jobs.rows.tolist(), jobs.firsts.tolist(), jobs.bases.tolist(), strict=True):
        if first < 0:
            continue
        slots = [base + position % jobs.period for position in range(first, first + layout.tokens)]
        for layer, tokens in enumerate(exact[:, slots]):
            skip = 0 if first else page_format.SINKS
            pages[layer, table[row, 1 + first // layout.tokens]] = encode(tokens, skip, gains[layer], layout)
            if skip:
                sinks_of(pages[layer, int(table[row, 0])], layout, exact.dtype).copy_(tokens[:skip])


@triton.jit
def _pack_page(
    Page: tl.tensor, Keys: tl.tensor, Gains: tl.tensor, first: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    token, channel = tl.arange(0, LAYOUT.tokens), tl.arange(0, LAYOUT.dim)[None, :]
    keys = codes.rotate(tl.load(Keys).to(tl.float32) * tl.load(Gains + channel))
    counted = (first + token >= SINKS)[:, None].to(tl.float32)
    mean, mean_scale = codes.to_int8(tl.sum(keys * counted, 0, keep_dims=True) / tl.sum(counted))
    tl.store(codes.section(Page, LAYOUT.mean, tl.int8) + channel, mean)
    tl.store(codes.section(Page, LAYOUT.mean_scale, tl.float32) + tl.arange(0, 8), mean_scale)
    key_codes, scales = codes.quantise(keys - mean.to(tl.float32) * mean_scale[:, None], LAYOUT.key_bits)
    codes.store_codes(Page, key_codes, LAYOUT.key_bits)
    tl.store(codes.section(Page, LAYOUT.key_scales, tl.float16) + token, scales)

    values = codes.rotate(tl.load(Keys + LAYOUT.dim).to(tl.float32) * tl.load(Gains + LAYOUT.dim + channel))
    value_codes, scales = codes.quantise(values, LAYOUT.value_bits)
    codes.store_codes(Page + LAYOUT.values, tl.trans(value_codes), LAYOUT.value_bits)
    tl.store(codes.section(Page, LAYOUT.value_scales, tl.float16) + token, scales)


@SlowToCompile
@triton.jit(do_not_specialize=["count", "period"], do_not_specialize_on_alignment=["Rows", "Firsts", "Bases"])
def _pack_pages(
    Pages: tl.tensor, Exact: tl.tensor, Gains: tl.tensor, Table: tl.tensor, Rows: tl.tensor,
    Firsts: tl.tensor, Bases: tl.tensor, count: int, period: int, pages_stride: tl.int64,
    exact_stride: tl.int64, table_width: tl.int64, HEADS: tl.constexpr, LAYOUT: tl.constexpr,
    JOBS: tl.constexpr,
) -> None:  # fmt: skip
    start, head, layer = tl.program_id(0) * JOBS, tl.program_id(1), tl.program_id(2)
    mine = start + tl.arange(0, JOBS)
    # While decoding, a row fills a page on one step in many: most programs stop here.
    if tl.max(tl.load(Firsts + mine, mine < count, -1)) < 0:
        return
    Pages += layer * pages_stride + head * LAYOUT.size
    Exact += layer * exact_stride
    Gains += (layer * HEADS + head) * 2 * LAYOUT.dim
    for job in range(start, start + 1 if JOBS == 1 else tl.minimum(start + JOBS, count)):
        first = tl.load(Firsts + job)
        if first >= 0:
            Row, base = Table + tl.load(Rows + job) * table_width, tl.load(Bases + job)
            page = tl.load(Row + 1 + first // LAYOUT.tokens).to(tl.int64)
            slots = base + (first.to(tl.int32) + tl.arange(0, LAYOUT.tokens)) % period
            Keys = keys_at(Exact, slots, head, HEADS, LAYOUT.dim)
            _pack_page(Pages + page * HEADS * LAYOUT.size, Keys, Gains, first, LAYOUT)
            if first == 0:
                HeadPage = Pages + tl.load(Row).to(tl.int64) * HEADS * LAYOUT.size
                Sinks = codes.sinks(HeadPage, Exact.dtype.element_ty)
                sink = tl.arange(0, SINKS)
                Source = keys_at(Exact, base + sink, head, HEADS, LAYOUT.dim)
                Target = keys_at(Sinks, sink, 0, 1, LAYOUT.dim)
                tl.store(Target, tl.load(Source))
                tl.store(Target + LAYOUT.dim, tl.load(Source + LAYOUT.dim))


@kernel_for(pack_pages_reference)
def pack_pages(
    pages: Tensor, exact: Tensor, gains: Tensor, table: Tensor, jobs: PageJobs, layout: PageLayout
) -> None:
    layers, _, heads, _ = pages.shape
    count = len(jobs.rows)
    per_program = 8 if layers > 1 else 1
    _pack_pages[triton.cdiv(count, per_program), heads, layers](
        pages, exact, gains, table, jobs.rows, jobs.firsts, jobs.bases, count, jobs.period, pages.stride(0),
        exact.stride(0), table.stride(0), heads, layout, per_program, num_warps=16 if layout.dim > 256 else 8,
        maxnreg=128 if layout.dim <= 128 else None,  # so that two programs share a multiprocessor
    )  # fmt: skip


def unpack_pages_reference(
    pages: Tensor, exact: Tensor, gains: Tensor, table: Tensor, jobs: PageJobs, layout: PageLayout
) -> None:
    """Unpacks the jobs' pages of one layer. Those with nothing to do must come last."""
    wanted = jobs.firsts >= 0
    rows, firsts, bases = jobs.rows[wanted], jobs.firsts[wanted], jobs.bases[wanted]
    if not len(rows):
        return
    tokens = decode(pages[table[rows, 1 + firsts // layout.tokens]], gains, layout)
    slots = bases[:, None] + (firsts[:, None] + firsts.new_tensor(range(layout.tokens))) % jobs.period
    exact[slots.flatten()] = tokens.to(exact.dtype)
    for row, base in zip(rows[firsts == 0].tolist(), bases[firsts == 0].tolist(), strict=True):
        exact[base : base + page_format.SINKS] = sinks_of(pages[int(table[row, 0])], layout, exact.dtype)


@triton.jit
def _unpack_page(
    Pages: tl.tensor, Exact: tl.tensor, Gains: tl.tensor, Row: tl.tensor, first: tl.tensor, base: tl.tensor,
    period: int, HEADS: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Unpacks the program's head and channels of a page."""
    head = tl.program_id(1)
    Page = Pages + (tl.load(Row + 1 + first // LAYOUT.tokens).to(tl.int64) * HEADS + head) * LAYOUT.size
    token, k = tl.arange(0, LAYOUT.tokens)[:, None], tl.arange(0, LAYOUT.dim)[:, None]
    channel = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    # A matmul rather than `rotate`: Triton 3.6 miscompiles sums across warps in the layout of `load_levels`.
    signs = codes.hadamard_signs(k, channel).to(tl.float16)
    keys = tl.dot(codes.load_levels(Page, LAYOUT.tokens, LAYOUT.dim, LAYOUT.key_bits).to(tl.float16), signs)
    values = codes.load_levels(Page + LAYOUT.values, LAYOUT.dim, LAYOUT.tokens, LAYOUT.value_bits)
    values = tl.dot(tl.trans(values.to(tl.float16)), signs)
    mean = tl.load(codes.section(Page, LAYOUT.mean, tl.int8) + tl.trans(k)).to(tl.float16)
    mean = tl.dot(tl.broadcast_to(mean, (LAYOUT.tokens, LAYOUT.dim)), signs)
    key_scales = tl.load(codes.section(Page, LAYOUT.key_scales, tl.float16) + token).to(tl.float32)
    keys *= key_scales * codes.codebook(LAYOUT.key_bits).unit
    keys += mean * tl.load(codes.section(Page, LAYOUT.mean_scale, tl.float32))
    value_scales = tl.load(codes.section(Page, LAYOUT.value_scales, tl.float16) + token).to(tl.float32)
    values *= value_scales * codes.codebook(LAYOUT.value_bits).unit

    HeadPage = Pages + (tl.load(Row).to(tl.int64) * HEADS + head) * LAYOUT.size
    Sinks = codes.sinks(HeadPage, Exact.dtype.element_ty)
    slot = base + (first.to(tl.int32) + token) % period
    rotated = (keys, values)
    for kind in tl.static_range(2):
        factors = LAYOUT.dim**-0.5 / tl.load(Gains + (2 * head + kind) * LAYOUT.dim + channel)
        x = (rotated[kind] * factors).to(Exact.dtype.element_ty)
        if first == 0:
            sinks = tl.load(Sinks + (2 * token + kind) * LAYOUT.dim + channel, token < SINKS)
            x = tl.where(token < SINKS, sinks.to(x.dtype), x)
        tl.store(Exact + ((slot * HEADS + head) * 2 + kind) * LAYOUT.dim + channel, x)


@SlowToCompile
@triton.jit(do_not_specialize=["count", "period"], do_not_specialize_on_alignment=["Rows", "Firsts", "Bases"])
def _unpack_pages(
    Pages: tl.tensor, Exact: tl.tensor, Gains: tl.tensor, Table: tl.tensor, Rows: tl.tensor,
    Firsts: tl.tensor, Bases: tl.tensor, count: int, period: int, table_width: tl.int64, HEADS: tl.constexpr,
    LAYOUT: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0)
    first = tl.load(Firsts + job)
    while first >= 0:
        Row, base = Table + tl.load(Rows + job) * table_width, tl.load(Bases + job)
        job += tl.num_programs(0)
        following = tl.load(Firsts + job, job < count, -1)
        _unpack_page(Pages, Exact, Gains, Row, first, base, period, HEADS, LAYOUT, BLOCK_D)
        first = following


@kernel_for(unpack_pages_reference)
def unpack_pages(
    pages: Tensor, exact: Tensor, gains: Tensor, table: Tensor, jobs: PageJobs, layout: PageLayout
) -> None:
    count, heads, blocks = len(jobs.rows), pages.shape[1], layout.dim // 64
    # A graph has jobs for its longest history, and a program for each would slow every short prompt.
    _unpack_pages[min(count, max(1, UNPACKING_PROGRAMS // (heads * blocks))), heads, blocks](
        pages, exact, gains, table, jobs.rows, jobs.firsts, jobs.bases, count, jobs.period, table.stride(0),
        heads, layout, 64, num_warps=4,
    )  # fmt: skip

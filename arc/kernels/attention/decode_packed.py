"""Decode attention straight from TurboQuant pages.

Codes become int8 levels by table lookup and go to the integer tensor cores, as the left operand, so
the few query heads are the narrow side and little is padded. The query and the probabilities are
rounded to int8 to meet them, which puts the result about 2% from the reference: a tenth of the error
that 3-bit values have anyway.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention import slots
from arc.kernels.attention.decode_merge import merge
from arc.kernels.attention.decode_plan import (
    EXACT_PARTS,
    Partials,
    Reads,
    Splits,
    claims,
    columns_of,
    has_spare_splits,
    next_part,
    split_at,
    store_partial,
)
from arc.kernels.attention.heads import Queries
from arc.kernels.attention.softmax import attend_tile, attention_reference, init_softmax
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import (
    LOG2_E,
    NO_SCORE,
    dependent_launch,
    kernel_for,
    ordered_sum,
    pdl_launch_dependents,
    pdl_wait,
)
from arc.kernels.kv_quant import codes, page_format
from arc.kernels.kv_quant.pages import SINKS
from arc.types.layouts import PageLayout

PROGRAMS = 3168  # over all KV heads, that fill the GPU
# Exact tokens loaded at once. More would take registers that the packed loop does not need.
BLOCK_N = tl.constexpr(16)


class PackedLayer(NamedTuple):
    """One layer's TurboQuant storage; see `kv_quant.pages`."""

    pages: Tensor
    rings: Tensor  # slots; row r keeps position p in slot r * ring + p % ring
    gains: Tensor
    table: Tensor
    ring: int
    layout: PageLayout


def packed_attention_reference(
    queries: Queries, layer: PackedLayer, reads: Reads, splits: Splits, scale: float
) -> Tensor:
    pages, rings, gains, table, ring, layout = layer
    out = torch.zeros_like(queries.exact).unflatten(0, reads.positions.shape)
    for i, (row, positions, begins, ends) in enumerate(zip(*reads, strict=True)):
        if positions[-1] < 0:
            continue
        recent = torch.arange(int(max(begins[0], ends[0])), int(positions[-1]) + 1, device=out.device)
        kv = rings[row * ring + recent % ring].float()
        visible = (recent >= torch.maximum(begins, ends)[:, None]) & (recent <= positions[:, None])
        first, end = int(begins[0]) // layout.tokens, int(ends[-1]) // layout.tokens
        if first < end:
            history = page_format.decode(pages[table[row, 1 + first : 1 + end]], gains, layout)
            if first == 0:
                head_page = pages[int(table[row, 0])]
                history[: page_format.SINKS] = page_format.sinks_of(head_page, layout, rings.dtype)
            old = torch.arange(first * layout.tokens, end * layout.tokens, device=out.device)
            kv = torch.cat([history, kv])
            visible = torch.cat([(old >= begins[:, None]) & (old < ends[:, None]), visible], 1)
        out[i] = attention_reference(queries.exact.view_as(out)[i], kv, visible, scale)
    return out.flatten(0, 1)


@triton.jit
def _attend_exact(
    queries: tl.tensor, Ring: tl.tensor, HeadPage: tl.tensor, positions: tl.tensor, begins: tl.tensor,
    ends: tl.tensor, scale: float, part: tl.tensor, KV_HEADS: tl.constexpr, RING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Attends to the exact tiles whose number is `part`, modulo the parts. The last part has the sinks."""
    DIM: tl.constexpr = queries.shape[1]
    acc, row_max, row_sum = init_softmax(queries.shape[0], DIM)
    oldest, newest = tl.maximum(begins, ends), tl.max(positions)
    lowest = tl.min(oldest)
    first_tile = lowest // BLOCK_N + ((part - lowest // BLOCK_N) & (EXACT_PARTS - 1))
    for start in range(first_tile * BLOCK_N, newest + 1, EXACT_PARTS * BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        Keys = slots.keys_at(Ring, position % RING, tl.program_id(0), KV_HEADS, DIM)
        written = (position >= lowest) & (position <= newest)
        keys, values = slots.load_pair(Keys, written[:, None], queries.dtype, DIM)
        visible = (position[None, :] >= oldest[:, None]) & (position[None, :] <= positions[:, None])
        acc, row_max, row_sum = attend_tile(queries, keys, values, visible, scale, acc, row_max, row_sum)
    # The head page is read once the first page is: until then the ring has the sinks.
    if (part == EXACT_PARTS - 1) & (tl.max(ends) > 0):
        sink = tl.arange(0, 16)
        Sinks = slots.keys_at(codes.sinks(HeadPage, queries.dtype), sink, 0, 1, DIM)
        sink_k, sink_v = slots.load_pair(Sinks, (sink < SINKS)[:, None], queries.dtype, DIM)
        seen = (sink[None, :] >= begins[:, None]) & (sink[None, :] < tl.minimum(ends, SINKS)[:, None])
        acc, row_max, row_sum = attend_tile(queries, sink_k, sink_v, seen, scale, acc, row_max, row_sum)
    return acc, row_max, row_sum


@triton.jit
def _attend_packed(
    queries: tl.tensor, query_scales: tl.tensor, Pages: tl.tensor, Row: tl.tensor, page: tl.tensor,
    first: tl.tensor, end: tl.tensor, begins: tl.tensor, ends: tl.tensor, KV_HEADS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Attends int8 queries [dim, columns] to a row's pages `first` to `end`, of which `page` is the first."""
    PAGE: tl.constexpr = LAYOUT.tokens
    DIM: tl.constexpr = LAYOUT.dim
    BLOCK_M: tl.constexpr = queries.shape[1]
    head, offset, channel = tl.program_id(0), tl.arange(0, PAGE), tl.arange(0, DIM)
    clear_begin, clear_end = tl.max(begins), tl.min(ends)  # every query sees the pages between these
    acc, row_sums = tl.zeros([DIM, BLOCK_M], tl.float32), tl.zeros([PAGE, BLOCK_M], tl.float32)
    row_max = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    for index in range(first, end):
        Page = Pages + (page.to(tl.int64) * KV_HEADS + head) * LAYOUT.size
        page = tl.load(Row + index + 1, index + 1 < end, 0)
        keys = codes.load_levels(Page, PAGE, DIM, LAYOUT.key_bits)
        values = codes.load_levels(Page + LAYOUT.values, DIM, PAGE, LAYOUT.value_bits)
        mean = tl.load(codes.section(Page, LAYOUT.mean, tl.int8) + channel)
        mean_scale = tl.load(codes.section(Page, LAYOUT.mean_scale, tl.float32))
        key_scales = tl.load(codes.section(Page, LAYOUT.key_scales, tl.float16) + offset).to(tl.float32)
        value_scales = tl.load(codes.section(Page, LAYOUT.value_scales, tl.float16) + offset).to(tl.float32)

        # The mean's score is the same for the whole page: one tensor-core tile of it is enough.
        mean_scores = tl.dot(tl.broadcast_to(mean[None, :], (16, DIM)), queries, out_dtype=tl.int32)
        mean_scores = (mean_scores.to(tl.float32) * mean_scale)[None, :, :]
        mean_scores = tl.reshape(tl.broadcast_to(mean_scores, (PAGE // 16, 16, BLOCK_M)), (PAGE, BLOCK_M))
        scores = tl.dot(keys, queries, out_dtype=tl.int32).to(tl.float32)
        scores = scores * (key_scales * codes.codebook(LAYOUT.key_bits).unit)[:, None] + mean_scores
        scores *= query_scales
        if (index * PAGE < clear_begin) | (index * PAGE >= clear_end):
            visible = (offset[:, None] >= begins - index * PAGE) & (index * PAGE < ends)
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 0))
        alpha = tl.exp2(row_max - new_max)[None, :]
        row_max = new_max
        probs = tl.exp2(scores - row_max[None, :])
        row_sums = row_sums * alpha + probs
        probs *= value_scales[:, None]
        prob_scale = (tl.maximum(tl.max(probs, 0), 1e-30) / 127)[None, :]
        # Adding 1.5 * 2**23 leaves the rounded integer in the low byte.
        rounded = (probs * (1 / prob_scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        acc = acc * alpha + tl.dot(values, rounded, out_dtype=tl.int32).to(tl.float32) * prob_scale
    return tl.trans(acc) * codes.codebook(LAYOUT.value_bits).unit, row_max, ordered_sum(tl.trans(row_sums))


@SlowToCompile
@triton.jit(
    do_not_specialize=["exact_parts", "capacity"],
    do_not_specialize_on_alignment=["Rows", "Positions", "Begins", "Ends"],
)
def _packed_parts(
    Exact: tl.tensor, Rotated: tl.tensor, QueryScales: tl.tensor, Pages: tl.tensor, Rings: tl.tensor,
    Table: tl.tensor, Rows: tl.tensor, Positions: tl.tensor, Begins: tl.tensor, Ends: tl.tensor,
    Work: tl.tensor, Claimed: tl.tensor, Outs: tl.tensor, Lse: tl.tensor, scale: float, exact_parts: int,
    capacity: int, table_width: tl.int64, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, LAYOUT: tl.constexpr, RING: tl.constexpr,
) -> None:  # fmt: skip
    """Computes all partials in one launch: the first programs read exact windows, the rest packed splits."""
    DIM: tl.constexpr = LAYOUT.dim
    head, part, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    scale *= LOG2_E
    if part < exact_parts:
        token, query = columns_of(part // EXACT_PARTS, head, BLOCK_M, QUERIES, KV_HEADS, GROUP)
        row, positions = tl.load(Rows + part // EXACT_PARTS), tl.load(Positions + token).to(tl.int32)
        begins, ends = tl.load(Begins + token).to(tl.int32), tl.load(Ends + token).to(tl.int32)
        HeadPage = Pages + (tl.load(Table + row * table_width).to(tl.int64) * KV_HEADS + head) * LAYOUT.size
        pdl_wait()
        pdl_launch_dependents()
        acc, row_max, row_sum = _attend_exact(
            tl.load(Exact + query[:, None] * DIM + channel[None, :]), Rings + row * RING * KV_HEADS * 2 * DIM,
            HeadPage, positions, begins, ends, scale, part % EXACT_PARTS, KV_HEADS, RING,
        )  # fmt: skip
        store_partial(Outs, Lse, part, acc, row_max, row_sum, QUERIES * GROUP, DIM)
        return
    sequence, row, first, end = split_at(Work, part - exact_parts, capacity)
    page = tl.load(Table + row * table_width + 1 + first)
    spare = has_spare_splits(Work, tl.num_programs(1) - exact_parts, capacity)
    pdl_wait()
    pdl_launch_dependents()
    while first < end:
        token, query = columns_of(sequence, head, max(BLOCK_M, 8), QUERIES, KV_HEADS, GROUP)
        begins = tl.maximum(tl.load(Begins + token).to(tl.int32), SINKS)
        acc, row_max, row_sum = _attend_packed(
            tl.load(Rotated + query[None, :] * DIM + channel[:, None]),
            tl.load(QueryScales + query)[None, :] * scale, Pages, Table + row * table_width + 1, page, first,
            end, begins[None, :], tl.load(Ends + token).to(tl.int32)[None, :], KV_HEADS, LAYOUT,
        )  # fmt: skip
        store_partial(Outs, Lse, part, acc, row_max, row_sum, QUERIES * GROUP, DIM)
        part = next_part(Claimed, spare)
        sequence, row, first, end = split_at(Work, part - exact_parts, capacity)
        page = tl.load(Table + row * table_width + 1 + first)


@kernel_for(packed_attention_reference)
def packed_attention(
    queries: Queries, layer: PackedLayer, reads: Reads, splits: Splits, scale: float
) -> Tensor:
    _, heads, dim = queries.exact.shape
    kv_heads = layer.pages.shape[1]
    sequences, per_sequence = reads.positions.shape
    exact_parts, capacity = sequences * EXACT_PARTS.value, len(splits.work)
    partials = Partials.empty(queries.exact, kv_heads, reads, exact_parts + capacity)
    block_m = triton.next_power_of_2(per_sequence * heads // kv_heads)
    # One warp needs no barriers; more join only when the sums would not fit its registers.
    num_warps = 4 if dim > 256 else 1 if dim * max(block_m, 8) <= 1024 else 2
    _packed_parts[kv_heads, exact_parts + min(capacity, PROGRAMS // kv_heads)](
        *queries, layer.pages, layer.rings, layer.table, *reads, splits.work,
        claims(layer.pages.device, kv_heads), *partials, scale, exact_parts, capacity, layer.table.stride(0),
        per_sequence, kv_heads, heads // kv_heads, block_m, layer.layout, layer.ring, num_warps=num_warps,
        num_stages=3, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return merge(queries.exact, partials, reads, splits, layer.gains)

"""Decode attention straight from TurboQuant pages.

Codes become int8 levels by table lookup and go to the integer tensor cores, as the left operand, so
the few query heads are the narrow side and little is padded. The query and the attention weights are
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
    columns_of,
    split_at,
    store_partial,
)
from arc.kernels.attention.heads import Queries
from arc.kernels.attention.softmax import attend_tile, attention_reference, no_tiles
from arc.kernels.dispatch import (
    LOG2_E,
    NO_SCORE,
    dependent_launch,
    kernel_for,
    pdl_launch_dependents,
    pdl_wait,
)
from arc.kernels.kv_quant import codes
from arc.kernels.kv_quant import page_format as packed_format
from arc.kernels.kv_quant.pages import SINKS
from arc.types.layouts import PageLayout

PROGRAMS = 3168  # how many splits, over all KV heads, fill the GPU
EXACT_PROGRAMS = 512
# Exact tokens loaded at once. More would take registers that the packed loop does not need.
STEP = tl.constexpr(16)


class PackedLayer(NamedTuple):
    """One layer's TurboQuant storage; see `packed_pages`."""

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
        rows = rings[row * ring + recent % ring].float()
        visible = (recent >= torch.maximum(begins, ends)[:, None]) & (recent <= positions[:, None])
        first, end = int(begins[0]) // layout.tokens, int(ends[-1]) // layout.tokens
        if first < end:
            history = packed_format.decode(pages[table[row, 1 + first : 1 + end]], gains, layout)
            if first == 0:
                history[: packed_format.SINKS] = packed_format.sinks_of(
                    pages[int(table[row, 0])], layout, rings.dtype
                )
            old = torch.arange(first * layout.tokens, end * layout.tokens, device=out.device)
            rows = torch.cat([history, rows])
            visible = torch.cat([(old >= begins[:, None]) & (old < ends[:, None]), visible], 1)
        out[i] = attention_reference(queries.exact.view_as(out)[i], rows, visible, scale)
    return out.flatten(0, 1)


@triton.jit
def _attend_exact(
    queries: tl.tensor, Ring: tl.tensor, HeadPage: tl.tensor, positions: tl.tensor, begins: tl.tensor,
    ends: tl.tensor, scale: float, part: tl.tensor, parts: int, KV_HEADS: tl.constexpr, RING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One part of the exact window. The last, which has least to do, takes the sinks too."""
    DIM: tl.constexpr = queries.shape[1]
    out, top, mass = no_tiles(queries.shape[0], DIM)
    oldest, newest = tl.maximum(begins, ends), tl.max(positions)
    for start in range(tl.min(oldest) + part * STEP, newest + 1, parts * STEP):
        position = start + tl.arange(0, STEP)
        Keys = slots.keys_at(Ring, position % RING, tl.program_id(0), KV_HEADS, DIM)
        keys, values = slots.load_pair(Keys, (position <= newest)[:, None], queries.dtype, DIM)
        visible = (position[None, :] >= oldest[:, None]) & (position[None, :] <= positions[:, None])
        out, top, mass = attend_tile(queries, keys, values, visible, scale, out, top, mass)
    # The head page is read once the first page is: until then the ring has the sinks.
    if (part == parts - 1) & (tl.max(ends) > 0):
        sink = tl.arange(0, 16)
        Sinks = slots.keys_at(codes.sinks(HeadPage, queries.dtype), sink, 0, 1, DIM)
        sink_keys, sink_values = slots.load_pair(Sinks, (sink < SINKS)[:, None], queries.dtype, DIM)
        seen = (sink[None, :] >= begins[:, None]) & (sink[None, :] < tl.minimum(ends, SINKS)[:, None])
        out, top, mass = attend_tile(queries, sink_keys, sink_values, seen, scale, out, top, mass)
    return out, top, mass


@triton.jit
def _attend_packed(
    queries: tl.tensor, steps: tl.tensor, Pages: tl.tensor, Row: tl.tensor, page: tl.tensor, first: tl.tensor,
    end: tl.tensor, begins: tl.tensor, ends: tl.tensor, KV_HEADS: tl.constexpr, LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Pages `first` to `end` of a row, the first of which is `page`, for int8 queries [dim, columns]."""
    PAGE: tl.constexpr = LAYOUT.tokens
    DIM: tl.constexpr = LAYOUT.dim
    PADDED: tl.constexpr = queries.shape[1]
    head, offset, channel = tl.program_id(0), tl.arange(0, PAGE), tl.arange(0, DIM)
    clear_begin, clear_end = tl.max(begins), tl.min(ends)  # every query sees the pages between these
    out, masses = tl.zeros([DIM, PADDED], tl.float32), tl.zeros([PAGE, PADDED], tl.float32)
    top = tl.full([PADDED], NO_SCORE, tl.float32)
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
        shared = tl.dot(tl.broadcast_to(mean[None, :], (16, DIM)), queries, out_dtype=tl.int32).to(tl.float32)
        shared = tl.reshape(
            tl.broadcast_to((shared * mean_scale)[None, :, :], (PAGE // 16, 16, PADDED)), (PAGE, PADDED)
        )
        scores = tl.dot(keys, queries, out_dtype=tl.int32).to(tl.float32)
        scores = scores * (key_scales * codes.codebook(LAYOUT.key_bits).unit)[:, None] + shared
        scores *= steps
        if (index * PAGE < clear_begin) | (index * PAGE >= clear_end):
            visible = (offset[:, None] >= begins - index * PAGE) & (index * PAGE < ends)
            scores = tl.where(visible, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 0))
        keep = tl.exp2(top - new_top)[None, :]
        top = new_top
        weights = tl.exp2(scores - top[None, :])
        masses = masses * keep + weights
        weights *= value_scales[:, None]
        step = (tl.maximum(tl.max(weights, 0), 1e-30) / 127)[None, :]
        # Adding 1.5 * 2**23 leaves the rounded integer in the low byte.
        rounded = (weights * (1 / step) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        out = out * keep + tl.dot(values, rounded, out_dtype=tl.int32).to(tl.float32) * step
    return tl.trans(out) * codes.codebook(LAYOUT.value_bits).unit, top, tl.sum(masses, 0)


@triton.jit(
    do_not_specialize=["sequences", "exact_parts"],
    do_not_specialize_on_alignment=["Rows", "Positions", "Begins", "Ends"],
)
def _packed_parts(
    Exact: tl.tensor, Rotated: tl.tensor, Steps: tl.tensor, Pages: tl.tensor, Rings: tl.tensor,
    Table: tl.tensor, Rows: tl.tensor, Positions: tl.tensor, Begins: tl.tensor, Ends: tl.tensor,
    Work: tl.tensor, Outs: tl.tensor, LogMasses: tl.tensor, scale: float, sequences: int, exact_parts: int,
    table_width: tl.int64, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, LAYOUT: tl.constexpr, RING: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs read exact windows and the rest packed splits, so both run at once."""
    DIM: tl.constexpr = LAYOUT.dim
    head, program, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    scale *= LOG2_E
    if program < sequences * exact_parts:
        token, query, _live = columns_of(program // exact_parts, head, COLUMNS, QUERIES, KV_HEADS, GROUP)
        row, positions = tl.load(Rows + program // exact_parts), tl.load(Positions + token).to(tl.int32)
        begins, ends = tl.load(Begins + token).to(tl.int32), tl.load(Ends + token).to(tl.int32)
        HeadPage = Pages + (tl.load(Table + row * table_width).to(tl.int64) * KV_HEADS + head) * LAYOUT.size
        pdl_wait()
        pdl_launch_dependents()
        out, top, mass = _attend_exact(
            tl.load(Exact + query[:, None] * DIM + channel[None, :]), Rings + row * RING * KV_HEADS * 2 * DIM,
            HeadPage, positions, begins, ends, scale, program % exact_parts, exact_parts, KV_HEADS, RING,
        )  # fmt: skip
        store_partial(Outs, LogMasses, out, top, mass, COLUMNS, DIM)
        return
    sequence, row, first, end = split_at(Work, program - sequences * exact_parts)
    token, query, _live = columns_of(sequence, head, max(COLUMNS, 8), QUERIES, KV_HEADS, GROUP)
    begins, ends = tl.maximum(tl.load(Begins + token).to(tl.int32), SINKS), tl.load(Ends + token).to(tl.int32)
    Row = Table + row * table_width + 1
    page = tl.load(Row + first)
    pdl_wait()
    pdl_launch_dependents()
    if first < end:
        out, top, mass = _attend_packed(
            tl.load(Rotated + query[None, :] * DIM + channel[:, None]),
            tl.load(Steps + query)[None, :] * scale, Pages, Row, page, first, end, begins[None, :],
            ends[None, :], KV_HEADS, LAYOUT,
        )  # fmt: skip
        store_partial(Outs, LogMasses, out, top, mass, COLUMNS, DIM)


@kernel_for(packed_attention_reference)
def packed_attention(
    queries: Queries, layer: PackedLayer, reads: Reads, splits: Splits, scale: float
) -> Tensor:
    (_, heads, dim), kv_heads = queries.exact.shape, layer.pages.shape[1]
    sequences, per_sequence = reads.positions.shape
    exact_parts = min(max(EXACT_PROGRAMS // (sequences * kv_heads), 1), EXACT_PARTS.value)
    programs = sequences * exact_parts + len(splits.work)
    partials = Partials.empty(queries.exact, kv_heads, reads, programs)
    columns = partials.outs.shape[2]
    # One warp needs no barriers; a second joins only when the sums would not fit its registers.
    warps = 1 if dim * max(columns, 8) <= 1024 else 2
    _packed_parts[kv_heads, programs](
        *queries, layer.pages, layer.rings, layer.table, *reads, splits.work, *partials, scale, sequences,
        exact_parts, layer.table.stride(0), per_sequence, kv_heads, heads // kv_heads, columns, layer.layout,
        layer.ring, num_warps=warps, num_stages=3, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return merge(queries.exact, partials, reads, splits, layer.gains)

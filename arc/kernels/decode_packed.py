"""Decode attention straight from TurboQuant pages.

Codes become int8 levels by table lookup and go to the integer tensor cores, as the left operand, so
the few query heads are the narrow side and little is padded. The query and the attention weights are
rounded to int8 to meet them, which puts the result about 2% from the reference: a tenth of the error
that 3-bit values have anyway.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels import packed_codes as codes
from arc.kernels import packed_format
from arc.kernels.decode_merge import PackedLayer, merge
from arc.kernels.decode_plan import Partials, Reads, Splits, claim_split, columns_of
from arc.kernels.dispatch import LOG2_E, NO_SCORE, dependent_launch, kernel_for
from arc.kernels.heads import Queries
from arc.kernels.packed_pages import SINKS
from arc.kernels.softmax import attention_reference

PROGRAMS = 4096  # how many splits, over all KV heads, fill the GPU
STAGES, MAXNREG = 2, None


def packed_attention_reference(
    queries: Queries, layer: PackedLayer, reads: Reads, splits: Splits, scale: float
) -> Tensor:
    pages, rings, gains, table, ring, layout = layer
    out = torch.zeros_like(queries.exact).unflatten(0, reads.positions.shape)
    for i, (row, positions, begins, ends) in enumerate(zip(*reads, strict=True)):
        if positions[0] < 0:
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


@triton.jit(do_not_specialize_on_alignment=["Begins", "Ends"])
def _packed_splits(
    Rotated: tl.tensor, Steps: tl.tensor, Pages: tl.tensor, Table: tl.tensor, Begins: tl.tensor, Ends: tl.tensor,
    Work: tl.tensor, Outs: tl.tensor, LogMasses: tl.tensor, scale: float, table_width: tl.int64,
    QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    sequence, row, first, end = claim_split(Work)
    if first == end:
        return
    PAGE: tl.constexpr = LAYOUT.tokens
    DIM: tl.constexpr = LAYOUT.dim
    PADDED: tl.constexpr = max(COLUMNS, 8)
    token, query, _ = columns_of(sequence, head, PADDED, QUERIES, KV_HEADS, GROUP)
    offset, channel = tl.arange(0, PAGE), tl.arange(0, DIM)
    queries = tl.load(Rotated + query[None, :] * DIM + channel[:, None])
    steps = (tl.load(Steps + query) * (scale * LOG2_E))[None, :]
    begins = tl.maximum(tl.load(Begins + token).to(tl.int32), SINKS)[None, :]
    ends = tl.load(Ends + token).to(tl.int32)[None, :]
    clear_begin, clear_end = tl.max(begins), tl.min(ends)  # every query sees the pages between these
    out, masses = tl.zeros([DIM, PADDED], tl.float32), tl.zeros([PAGE, PADDED], tl.float32)
    top = tl.full([PADDED], NO_SCORE, tl.float32)
    Row = Table + row * table_width + 1
    page = tl.load(Row + first)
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
    column, mass = tl.arange(0, PADDED), tl.maximum(tl.sum(masses, 0), 1e-30)
    at = (tl.program_id(1) * KV_HEADS + head) * COLUMNS + column
    tl.store(LogMasses + at, top + tl.log2(mass), column < COLUMNS)
    out *= (codes.codebook(LAYOUT.value_bits).unit / mass)[None, :]
    tl.store(Outs + at[None, :] * DIM + channel[:, None], out, column[None, :] < COLUMNS)


@kernel_for(packed_attention_reference)
def packed_attention(
    queries: Queries, layer: PackedLayer, reads: Reads, splits: Splits, scale: float
) -> Tensor:
    (_, heads, dim), kv_heads = queries.exact.shape, layer.pages.shape[1]
    partials = Partials.empty(queries.exact, kv_heads, reads, splits)
    columns = partials.outs.shape[2]
    # One warp needs no barriers; a second joins only when the sums would not fit its registers.
    warps = 1 if dim * max(columns, 8) <= 1024 else 2
    _packed_splits[kv_heads, len(splits.work)](
        queries.rotated, queries.steps, layer.pages, layer.table, reads.begins, reads.ends, splits.work, *partials,
        scale, layer.table.stride(0), reads.positions.shape[1], kv_heads, heads // kv_heads, columns, layer.layout,
        num_warps=warps, num_stages=STAGES, maxnreg=MAXNREG, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return merge(queries.exact, partials, reads, splits, scale, layer)

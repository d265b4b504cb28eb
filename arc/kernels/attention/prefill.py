"""Causal attention for ragged prefill chunks, over contexts that lie side by side in scratch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import channels, without_repeats
from arc.kernels.attention.softmax import attend_tile, attention_reference, init_softmax
from arc.kernels.dispatch import LOG2_E, kernel_for


class Contexts(NamedTuple):
    """The chunks of a step. A span is (first query, queries, first slot, slots before the chunk's own)."""

    spans: Tensor
    longest: int  # the most queries in one chunk
    window: int | None


class Tiling(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys
    num_warps: int
    num_stages: int


def _tiling(dim: int, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(32, 16, 4, 1)
    return Tiling(128, 32, 8, 3) if dim <= 128 else Tiling(64, 32, 4, 2)


def prefill_attention_reference(queries: Tensor, scratch: Tensor, contexts: Contexts, scale: float) -> Tensor:
    """Attends each chunk to its context. A span of -1 is padding; a query in no span may get any result."""
    out = torch.full_like(queries, torch.nan)
    for first, count, base, history in contexts.spans[contexts.spans[:, 1] > 0].tolist():
        index = torch.arange(history + count, device=queries.device)
        age = index[history:, None] - index
        visible = (age >= 0) & (age < (contexts.window or len(index)))
        chunk = slice(first, first + count)
        out[chunk] = attention_reference(queries[chunk], scratch[base : base + len(index)], visible, scale)
    return out


@triton.jit(do_not_specialize_on_alignment=["Spans"])
def _prefill_attention(
    Queries: tl.tensor, Scratch: tl.tensor, Spans: tl.tensor, Out: tl.tensor, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    head, Span = tl.program_id(0), Spans + 4 * tl.program_id(2)
    # The last tiles see the most keys, so they start first.
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    count, history = tl.load(Span + 1).to(tl.int32), tl.load(Span + 3).to(tl.int32)
    if start >= count:
        return
    query, key, channel = start + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), channels(DIM)
    offsets = ((tl.load(Span).to(tl.int64) + query[:, None]) * HEADS + head) * DIM + channel
    queries = without_repeats(tl.load(Queries + offsets, query[:, None] < count, 0.0), DIM)
    SLOT: tl.constexpr = KV_HEADS * 2 * DIM
    Context = Scratch + tl.load(Span + 2).to(tl.int64) * SLOT + head // (HEADS // KV_HEADS) * 2 * DIM
    kv_offsets = key[:, None] * SLOT + channel
    acc, row_max, row_sum = init_softmax(BLOCK_M, DIM)
    scale *= LOG2_E

    if WINDOW is None:  # all queries see the tiles below the diagonal, which need no mask
        mask_start = (history + start) // BLOCK_N * BLOCK_N
        for first in range(0, mask_start, BLOCK_N):
            Keys = Context + tl.cast(first, tl.int64) * SLOT + kv_offsets
            keys, values = tl.load(Keys), tl.load(Keys + DIM)
            acc, row_max, row_sum = attend_tile(queries, keys, values, None, scale, acc, row_max, row_sum)
    else:
        mask_start = tl.maximum(history + start - WINDOW + 1, 0)
    end = history + tl.minimum(start + BLOCK_M, count)
    for first in range(mask_start, end, BLOCK_N):
        Keys = Context + tl.cast(first, tl.int64) * SLOT + kv_offsets
        mask = (first + key < end)[:, None]
        age = history + query[:, None] - (first + key)[None, :]
        visible = age >= 0
        if WINDOW is not None:
            visible &= age < WINDOW
        keys, values = tl.load(Keys, mask, 0.0), tl.load(Keys + DIM, mask, 0.0)
        acc, row_max, row_sum = attend_tile(queries, keys, values, visible, scale, acc, row_max, row_sum)
    tl.store(Out + offsets, acc / tl.maximum(row_sum, 1e-30)[:, None], query[:, None] < count)


@kernel_for(prefill_attention_reference)
def prefill_attention(queries: Tensor, scratch: Tensor, contexts: Contexts, scale: float) -> Tensor:
    _, heads, dim = queries.shape
    out, tiling = torch.empty_like(queries), _tiling(dim, queries.dtype)
    _prefill_attention[heads, triton.cdiv(contexts.longest, tiling.block_m), len(contexts.spans)](
        queries, scratch, contexts.spans, out, scale, heads, scratch.shape[1], dim, contexts.window,
        tiling.block_m, tiling.block_n, num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip
    return out

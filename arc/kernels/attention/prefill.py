"""Causal attention for ragged prefill chunks, over contexts that lie side by side in scratch.

Keys are tiled at absolute positions, and a tile that a query cannot see changes none of its bits. So a
query's result does not depend on where its chunk starts or ends.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from arc.kernels.attention.prefill_far import FAR, attend_far
from arc.kernels.attention.prefill_plan import Contexts, exact_from, exact_start, prefill_tiling, tile_span
from arc.kernels.attention.slots import channels, without_repeats
from arc.kernels.attention.softmax import attend_tile, attention_reference, init_softmax
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import LOG2_E, is_hopper, kernel_for


def prefill_attention_reference(queries: Tensor, scratch: Tensor, contexts: Contexts, scale: float) -> Tensor:
    """Attends each chunk to its context. A query in no chunk may get any result."""
    out = torch.full_like(queries, torch.nan)
    for place, count, start, base, exact_base in contexts.spans[contexts.spans[:, 1] > 0].tolist():
        positions = torch.arange(start, start + count, device=queries.device)[:, None]
        oldest = (positions - (contexts.window or start + count) + 1).clamp_min(0)
        exact = exact_start(positions, contexts.page) if contexts.page else torch.zeros_like(positions)
        kv, visible = [], []
        for slot, begins, ends in (base, oldest, exact), (exact_base, oldest.maximum(exact), positions + 1):
            keys = torch.arange(int(begins[0]), max(int(begins[0]), int(ends[-1])), device=queries.device)
            kv.append(scratch[slot + keys])
            visible.append((keys >= begins) & (keys < ends))
        chunk = slice(place, place + count)
        out[chunk] = attention_reference(queries[chunk], torch.cat(kv), torch.cat(visible, 1), scale)
    return out


@triton.jit
def _attend_between(
    queries: tl.tensor, Context: tl.tensor, begins: tl.tensor, ends: tl.tensor, first: tl.tensor,
    end: tl.tensor, scale: float, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, SLOT: tl.constexpr,
    DIM: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Attends each query to its own `begins` to `ends`, among the positions from `first` to `end`."""
    key, counts = tl.arange(0, BLOCK_N), tl.maximum(ends - begins, 0).to(tl.uint32)
    for start in range(first // BLOCK_N * BLOCK_N, end, BLOCK_N):
        Keys = Context + tl.cast(start, tl.int64) * SLOT + (key[:, None] * SLOT + channels(DIM))
        position = start + key
        mask = ((position >= first) & (position < end))[:, None]
        keys, values = tl.load(Keys, mask, 0.0), tl.load(Keys + DIM, mask, 0.0)
        # Unsigned, one comparison checks both ends.
        visible = (key[None, :] + (start - begins)[:, None]).to(tl.uint32) < counts[:, None]
        acc, row_max, row_sum = attend_tile(
            queries, keys, values, visible, scale, acc, row_max, row_sum, False
        )
    return acc, row_max, row_sum


@triton.jit
def _oldest(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0)


@SlowToCompile
@triton.jit
def _prefill_attention(
    Queries: tl.tensor, Scratch: tl.tensor, ScratchTiles: tl.tensor_descriptor, Spans: tl.tensor,
    Tiles: tl.tensor, Out: tl.tensor, scale: float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_H: tl.constexpr, STOP: tl.constexpr,
) -> None:  # fmt: skip
    QUERIES: tl.constexpr = BLOCK_M // BLOCK_H
    SLOT: tl.constexpr = KV_HEADS * 2 * DIM
    Span, place, first, end = tile_span(Spans, Tiles, QUERIES, 0, STOP)
    head = tl.program_id(0) * BLOCK_H
    if first >= end:
        return
    count, base = end - first, tl.load(Span + 3)
    query, member = tl.arange(0, BLOCK_M) // BLOCK_H, tl.arange(0, BLOCK_M) % BLOCK_H
    origin = (place * HEADS + head) * DIM
    offsets = (query * HEADS + member)[:, None] * DIM + channels(DIM)
    queries = without_repeats(tl.load(Queries + origin + offsets, query[:, None] < count, 0.0), DIM)
    column = head // (HEADS // KV_HEADS) * 2 * DIM
    Scratch += column
    Context, positions = Scratch + base * SLOT, first + query
    acc, row_max, row_sum = init_softmax(BLOCK_M, DIM)
    scale *= LOG2_E

    done, begins = _oldest(first, WINDOW), _oldest(positions, WINDOW)
    if WINDOW is None:  # the tiles that all the queries see need no mask
        done = (first if PAGE is None else exact_from(first, PAGE)) // BLOCK_N * BLOCK_N
        kv_offsets = tl.arange(0, BLOCK_N)[:, None] * SLOT + channels(DIM)
        for start in range(0, done, BLOCK_N):
            if ScratchTiles is None:
                Keys = Context + tl.cast(start, tl.int64) * SLOT + kv_offsets
                keys, values = tl.load(Keys), tl.load(Keys + DIM)
            else:
                slot = base.to(tl.int32) + start
                keys, values = ScratchTiles.load([slot, column]), ScratchTiles.load([slot, column + DIM])
            acc, row_max, row_sum = attend_tile(
                queries, keys, values, None, scale, acc, row_max, row_sum, False
            )
    if PAGE is not None:
        exact = exact_from(positions, PAGE)
        acc, row_max, row_sum = _attend_between(
            queries, Context, begins, exact, done, exact_from(end - 1, PAGE), scale, acc, row_max, row_sum,
            SLOT, DIM, BLOCK_N,
        )  # fmt: skip
        Context = Scratch + tl.load(Span + 4) * SLOT
        done, begins = tl.maximum(done, exact_from(first, PAGE)), tl.maximum(begins, exact)
    acc, row_max, row_sum = _attend_between(
        queries, Context, begins, positions + 1, done, end, scale, acc, row_max, row_sum, SLOT, DIM, BLOCK_N
    )
    tl.store(Out + origin + offsets, acc * (1 / tl.maximum(row_sum, 1e-30))[:, None], query[:, None] < count)


@kernel_for(prefill_attention_reference)
def prefill_attention(queries: Tensor, scratch: Tensor, contexts: Contexts, scale: float) -> Tensor:
    (_, heads, dim), kv_heads = queries.shape, scratch.shape[1]
    out = torch.empty_like(queries)
    tiling = prefill_tiling(dim, heads // kv_heads, queries.dtype)
    # Hopper's copy engine (TMA) spares the threads the addresses of the unmasked tiles.
    by_tma = is_hopper() and dim in (64, 128, 256) and queries.itemsize == 2
    tiles = TensorDescriptor.from_tensor(scratch.flatten(1), [tiling.block_n, dim]) if by_tma else None
    stop = FAR if by_tma and dim == 128 and contexts.window is None else None
    _prefill_attention[heads // tiling.heads, len(contexts.tiles)](
        queries, scratch, tiles, contexts.spans, contexts.tiles, out, scale, heads, kv_heads, dim,
        contexts.window, contexts.page, tiling.block_m, tiling.block_n, tiling.heads, stop,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages, maxnreg=tiling.max_registers,
    )  # fmt: skip
    if stop and contexts.longest > stop:
        attend_far(queries, scratch, contexts, scale, tiling.heads, out)
    return out

"""Causal attention for ragged prefill chunks, over contexts that lie side by side in scratch.

Keys are tiled at absolute positions, and a tile that a query cannot see changes none of its bits. So a
query's result does not depend on where its chunk starts or ends.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from arc.kernels.attention.slots import channels, without_repeats
from arc.kernels.attention.softmax import attend_tile, attention_reference, init_softmax
from arc.kernels.dispatch import LOG2_E, has_large_shared_memory, is_hopper, kernel_for
from arc.types.layouts import EXACT_GRID

GRID = tl.constexpr(EXACT_GRID)
FAR = 3072  # from this position on, wider tiles of keys repay their masked ends


class Contexts(NamedTuple):
    """What a step's chunks read. Position p of one lies in slot `base + p`.

    With a `page`, that is its unpacked copy, and a query reads its exact window at `exact_base + p` instead.
    """

    spans: Tensor  # [chunks, 5]: (first query's place in the step, queries, first position, base, exact base)
    tiles: Tensor  # [tiles, 2]: (chunk, which run of `Tiling.queries` in it); negative is padding
    window: int | None
    page: int | None
    longest: int  # no chunk ends beyond this


class Tiling(NamedTuple):
    block_m: int  # queries times `heads`
    block_n: int  # keys
    num_warps: int
    num_stages: int
    max_registers: int | None = None
    heads: int = 1  # that share a KV head. Side by side they make a tile short, so less of it is masked
    start: int = 0  # the first position whose query it serves

    @property
    def queries(self) -> int:
        return self.block_m // self.heads


def prefill_tilings(dim: int, group: int, dtype: torch.dtype, window: int | None) -> list[Tiling]:
    """The tilings for `group` query heads per KV head, of one height. A query's position picks one."""
    if dtype == torch.float32:
        tiling = Tiling(32, 16, 4, 1)
    elif dim > 256:
        tiling = Tiling(64, 32, 8, 2) if has_large_shared_memory() else Tiling(32, 16, 4, 2)
    elif dim > 128:
        tiling = Tiling(128, 64, 8, 2) if is_hopper() else Tiling(64, 32, 4, 2)
    else:  # two programs fit a multiprocessor, and one's softmax runs while the other multiplies
        tiling = Tiling(128, 64, 8, 2, max_registers=128 if is_hopper() else None)
    tiling = tiling._replace(heads=max(count for count in range(1, 9) if group % count == 0))
    if dim == 128 and dtype != torch.float32 and window is None and is_hopper():
        return [tiling, Tiling(128, 128, 8, 3, heads=tiling.heads, start=FAR)]
    return [tiling]


def exact_start(positions: Tensor, page: int, last_prompt: Tensor | None = None) -> Tensor:
    """Where each query's exact window starts: at the page before its own, or at a later point of the grid.

    A prefix hit resumes at such a point, with no exact tokens. None lies past the prompt's last position.
    """
    latest = positions if last_prompt is None else torch.minimum(positions, last_prompt)
    return torch.maximum(positions - positions % page - page, latest - latest % EXACT_GRID).clamp_min_(0)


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
def _exact_start(position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - position % PAGE - PAGE, position - position % GRID)


@triton.jit
def _oldest(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _prefill_attention(
    Queries: tl.tensor, Scratch: tl.tensor, ScratchTiles: tl.tensor_descriptor, Spans: tl.tensor,
    Tiles: tl.tensor, Out: tl.tensor, scale: float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_H: tl.constexpr, START: tl.constexpr, STOP: tl.constexpr,
) -> None:  # fmt: skip
    QUERIES: tl.constexpr = BLOCK_M // BLOCK_H
    SLOT: tl.constexpr = KV_HEADS * 2 * DIM
    # A chunk's last tiles see the most keys, so they start first.
    head, Tile = tl.program_id(0) * BLOCK_H, Tiles + 2 * (tl.num_programs(1) - 1 - tl.program_id(1))
    Span, offset = Spans + 5 * tl.load(Tile), tl.load(Tile + 1).to(tl.int32) * QUERIES
    if offset < 0:
        return
    size, chunk_start = tl.load(Span + 1).to(tl.int32), tl.load(Span + 2).to(tl.int32)
    first = tl.maximum(chunk_start + offset, START)
    end = tl.minimum(chunk_start + tl.minimum(offset + QUERIES, size), STOP)
    if first >= end:
        return
    count, base = end - first, tl.load(Span + 3)
    query, member = tl.arange(0, BLOCK_M) // BLOCK_H, tl.arange(0, BLOCK_M) % BLOCK_H
    origin = ((tl.load(Span) + first - chunk_start) * HEADS + head) * DIM
    offsets = (query * HEADS + member)[:, None] * DIM + channels(DIM)
    queries = without_repeats(tl.load(Queries + origin + offsets, query[:, None] < count, 0.0), DIM)
    column = head // (HEADS // KV_HEADS) * 2 * DIM
    Scratch += column
    Context, positions = Scratch + base * SLOT, first + query
    acc, row_max, row_sum = init_softmax(BLOCK_M, DIM)
    scale *= LOG2_E

    done, begins = _oldest(first, WINDOW), _oldest(positions, WINDOW)
    if WINDOW is None:  # the tiles that all the queries see need no mask
        done = (first if PAGE is None else _exact_start(first, PAGE)) // BLOCK_N * BLOCK_N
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
        exact = _exact_start(positions, PAGE)
        acc, row_max, row_sum = _attend_between(
            queries, Context, begins, exact, done, _exact_start(end - 1, PAGE), scale, acc, row_max, row_sum,
            SLOT, DIM, BLOCK_N,
        )  # fmt: skip
        Context = Scratch + tl.load(Span + 4) * SLOT
        done, begins = tl.maximum(done, _exact_start(first, PAGE)), tl.maximum(begins, exact)
    acc, row_max, row_sum = _attend_between(
        queries, Context, begins, positions + 1, done, end, scale, acc, row_max, row_sum, SLOT, DIM, BLOCK_N
    )
    tl.store(Out + origin + offsets, acc * (1 / tl.maximum(row_sum, 1e-30))[:, None], query[:, None] < count)


@kernel_for(prefill_attention_reference)
def prefill_attention(queries: Tensor, scratch: Tensor, contexts: Contexts, scale: float) -> Tensor:
    (_, heads, dim), kv_heads = queries.shape, scratch.shape[1]
    out = torch.empty_like(queries)
    tilings = prefill_tilings(dim, heads // kv_heads, queries.dtype, contexts.window)
    # Hopper's copy engine (TMA) spares the threads the addresses of the unmasked tiles.
    by_tma = is_hopper() and dim in (64, 128, 256) and queries.itemsize == 2
    for tiling, stop in zip(tilings, [*(each.start for each in tilings[1:]), 2**31 - 1], strict=True):
        if tiling.start > contexts.longest:
            break
        tiles = TensorDescriptor.from_tensor(scratch.flatten(1), [tiling.block_n, dim]) if by_tma else None
        _prefill_attention[heads // tiling.heads, len(contexts.tiles)](
            queries, scratch, tiles, contexts.spans, contexts.tiles, out, scale, heads, kv_heads, dim,
            contexts.window, contexts.page, tiling.block_m, tiling.block_n, tiling.heads, tiling.start, stop,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, maxnreg=tiling.max_registers,
        )  # fmt: skip
    return out

"""One softmax over a sliding window, compressed entries and a sink. Each vector is both key and value."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.cache.stores.vectors import VectorLayer
from arc.kernels.attention.paged_vectors import VectorLayout, load_vectors
from arc.kernels.attention.slots import padded
from arc.kernels.attention.softmax import attend_tile, no_tiles
from arc.kernels.dispatch import (
    LOG2_E,
    NO_SCORE,
    dependent_launch,
    is_hopper,
    kernel_for,
    pdl_launch_dependents,
    pdl_wait,
)
from arc.kernels.gemm.gemm import PROGRAMS

REFERENCE_TOKENS = 32  # whose rows the reference gathers at once
MOST_SPLITS = tl.constexpr(32)


class Memory(NamedTuple):
    window: VectorLayer
    window_size: int
    compressed: VectorLayer | None
    chosen: Tensor | None  # as `Indexer` gives them; without it, a token reads every complete entry


def attend_reference(queries: Tensor, sinks: Tensor, memory: Memory) -> Tensor:
    """Queries [tokens, heads, dim] and the result are in the basis of the cache's format."""
    (window, size, compressed, chosen), out = memory, torch.empty_like(queries)
    for start in range(0, len(queries), REFERENCE_TOKENS):
        tile = slice(start, start + REFERENCE_TOKENS)
        reads = [(window, window.tokens.positions[tile, None] - torch.arange(size, device=out.device))]
        if compressed:
            reads.append((compressed, compressed.complete(tile) if chosen is None else chosen[tile].long()))
        rows = torch.cat([vectors.read(tile, entries) for vectors, entries in reads], 1).float()
        absent = torch.cat([entries for _, entries in reads], 1)[:, None] < 0
        scores = (queries[tile].float() @ rows.mT * rows.shape[2] ** -0.5).masked_fill_(absent, -torch.inf)
        out[tile] = (
            torch.cat([scores, sinks[:, None].expand(len(rows), -1, 1)], 2).softmax(2)[..., :-1] @ rows
        )
    return out


@triton.jit(
    do_not_specialize=["table_width"],
    do_not_specialize_on_alignment=["Sinks", "Rows", "Positions", "WindowTable", "EntryTable"],
)
def _attend(
    Queries: tl.tensor, Sinks: tl.tensor, Rows: tl.tensor, Positions: tl.tensor, Window: tl.tensor,
    WindowTable: tl.tensor, Entries: tl.tensor, EntryTable: tl.tensor, Chosen: tl.tensor, Out: tl.tensor,
    LogMasses: tl.tensor, table_width: int, HEADS: tl.constexpr, SIZE: tl.constexpr, RATIO: tl.constexpr,
    TOP: tl.constexpr, WINDOW: tl.constexpr, ENTRIES: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Splits take turns at the tiles, so the work follows the true length. The first also has the sink."""
    DIM: tl.constexpr = WINDOW.dim
    BLOCKS: tl.constexpr = triton.cdiv(HEADS, HEAD_BLOCK)
    token, split, splits = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head, channel = (
        tl.program_id(0) % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK),
        tl.arange(0, padded(DIM)),
    )
    live, scale = (head < HEADS)[:, None] & (channel < DIM)[None, :], DIM**-0.5 * LOG2_E
    out, top, mass = no_tiles(HEAD_BLOCK, DIM)
    top = tl.where(split == 0, tl.load(Sinks + head, head < HEADS, 0.0) * LOG2_E, top)
    mass += (split == 0).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    queries = tl.load(Queries + (token * HEADS + head[:, None]) * DIM + channel[None, :], live, 0.0)
    length, row = tl.load(Positions + token).to(tl.int32) + 1, tl.load(Rows + token) * table_width

    for start in range(tl.maximum(length - SIZE, 0) + split * BLOCK, length, splits * BLOCK):
        at = start + tl.arange(0, BLOCK)
        rows = load_vectors(Window, WindowTable + row, at, at < length, queries.dtype, WINDOW)
        out, top, mass = attend_tile(queries, rows, rows, (at < length)[None, :], scale, out, top, mass)
    if Entries is not None:
        count = length // RATIO if Chosen is None else tl.minimum(length // RATIO, TOP)
        for start in range((splits - 1 - split) * BLOCK, count, splits * BLOCK):
            at = start + tl.arange(0, BLOCK)
            entries = at if Chosen is None else tl.load(Chosen + token * TOP + at, at < count, 0)
            rows = load_vectors(Entries, EntryTable + row, entries, at < count, queries.dtype, ENTRIES)
            out, top, mass = attend_tile(queries, rows, rows, (at < count)[None, :], scale, out, top, mass)

    part, mass = (token * HEADS + head) * splits + split, tl.maximum(mass, 1e-30)
    tl.store(Out + part[:, None] * DIM + channel[None, :], out / mass[:, None], live)
    if LogMasses is not None:
        tl.store(LogMasses + part, top + tl.log2(mass), head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _merge(Parts: tl.tensor, LogMasses: tl.tensor, Out: tl.tensor, splits: int, DIM: tl.constexpr) -> None:
    query, channel, every = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, padded(DIM)),
        tl.arange(0, MOST_SPLITS),
    )
    pdl_wait()
    pdl_launch_dependents()
    log_masses = tl.load(LogMasses + query * splits + every, every < splits, NO_SCORE)
    top, merged = tl.max(log_masses), tl.zeros(channel.shape, tl.float32)
    for first in range(0, splits, 8):
        for i in tl.static_range(8):  # unrolled, so that these loads are all in flight at once
            part, live = query * splits + first + i, first + i < splits
            values = tl.load(Parts + part * DIM + channel, live & (channel < DIM), 0.0)
            merged += tl.exp2(tl.load(LogMasses + part, live, NO_SCORE) - top) * values.to(tl.float32)
    tl.store(Out + query * DIM + channel, merged / tl.sum(tl.exp2(log_masses - top)), channel < DIM)


class Tiling(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int
    programs: int = PROGRAMS  # that fill the GPU


def _tiling(queries: Tensor, layout: VectorLayout) -> Tiling:
    # Rows that are wider or must be unpacked leave registers and shared memory for fewer of them.
    if queries.dtype == torch.float32 or layout.bits or layout.fp8_channels:
        return Tiling(16, 16, 8, 2)
    # As measured on an H200: with tokens enough, a program reads each row once for all of the heads.
    if len(queries) >= 24 and queries.shape[1] % 64 == 0 and is_hopper():
        return Tiling(64, 32, 8, 3, PROGRAMS // 2)
    return Tiling(16, 32, 8 if len(queries) <= 4 else 4, 3)


@kernel_for(attend_reference)
def attend(queries: Tensor, sinks: Tensor, memory: Memory) -> Tensor:
    (tokens, heads, dim), (window, size, compressed, chosen) = queries.shape, memory
    layout, out = window.store.format.layout, torch.empty_like(queries)
    tiling, top = _tiling(queries, layout), 0 if chosen is None else chosen.shape[1]
    programs = tokens * triton.cdiv(heads, tiling.heads)
    most = MOST_SPLITS.value if compressed and not top else triton.cdiv(size + top, tiling.rows)
    splits = max(1, min(tiling.programs // programs, most, MOST_SPLITS.value))
    parts, log_masses = out, None
    if splits > 1:
        parts, log_masses = out.new_empty(tokens, heads, splits, dim), sinks.new_empty(tokens, heads, splits)
    store = compressed.store if compressed else None
    _attend[programs, splits](
        queries, sinks, window.tokens.rows, window.tokens.positions, window.pages, window.store.table,
        compressed and compressed.pages, store and store.table, chosen, parts, log_masses,
        window.store.table.stride(0), heads, size, store and store.stride, top, layout,
        store and store.format.layout, tiling.heads, tiling.rows,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=dependent_launch(),
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * heads,)](
            parts, log_masses, out, splits, dim, num_warps=2, launch_pdl=dependent_launch()
        )
    return out

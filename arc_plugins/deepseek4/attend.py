"""One softmax over a sliding window, compressed entries and a sink. Each vector is both key and value."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.plugins.kernels import (
    LOG2_E,
    NO_SCORE,
    SlowToCompile,
    attend_tile,
    dependent_launch,
    init_softmax,
    is_hopper,
    kernel_for,
    load_vectors,
    padded,
    pdl_launch_dependents,
    pdl_relay,
    pdl_wait,
)
from arc.plugins.layers import VectorLayer
from arc_plugins.deepseek4 import attend_hopper as hopper

REFERENCE_TOKENS = 32  # whose entries the reference gathers at once
MAX_SPLITS = tl.constexpr(8)
SPLIT_ENTRIES = 128  # that a generated token gives each of its splits, where their number is bounded


class Memory(NamedTuple):
    window: VectorLayer
    window_size: int
    compressed: VectorLayer | None
    chosen: Tensor | None  # as `Indexer` gives them; without it, a token reads every complete entry


def attend_reference(queries: Tensor, sinks: Tensor, memory: Memory) -> Tensor:
    """Attends queries [tokens, heads, dim] to the memory. They and the result are in the cache's basis."""
    window, size, compressed, chosen = memory
    out = torch.empty_like(queries)
    for start in range(0, len(queries), REFERENCE_TOKENS):
        tile = slice(start, start + REFERENCE_TOKENS)
        reads = [(window, window.tokens.positions[tile, None] - torch.arange(size, device=out.device))]
        if compressed:
            reads.append((compressed, compressed.complete(tile) if chosen is None else chosen[tile].long()))
        kv = torch.cat([vectors.read(tile, entries) for vectors, entries in reads], 1).float()
        absent = torch.cat([entries for _, entries in reads], 1)[:, None] < 0
        scores = (queries[tile].float() @ kv.mT * kv.shape[2] ** -0.5).masked_fill_(absent, -torch.inf)
        probs = torch.cat([scores, sinks[:, None].expand(len(kv), -1, 1)], 2).softmax(2)
        out[tile] = probs[..., :-1] @ kv
    return out


@SlowToCompile
@triton.jit(
    do_not_specialize=["table_width"],
    do_not_specialize_on_alignment=["Sinks", "Rows", "Positions", "WindowTable", "EntryTable"],
)
def _attend(
    Queries: tl.tensor, Sinks: tl.tensor, Rows: tl.tensor, Positions: tl.tensor, Window: tl.tensor,
    WindowTable: tl.tensor, Entries: tl.tensor, EntryTable: tl.tensor, Chosen: tl.tensor, Out: tl.tensor,
    Lse: tl.tensor, table_width: int, HEADS: tl.constexpr, WINDOW_SIZE: tl.constexpr, RATIO: tl.constexpr,
    TOP_K: tl.constexpr, WINDOW_LAYOUT: tl.constexpr, ENTRY_LAYOUT: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Attends one split. Splits alternate at the tiles, to follow the true length. Split 0 has the sink."""
    DIM: tl.constexpr = WINDOW_LAYOUT.dim
    BLOCKS: tl.constexpr = triton.cdiv(HEADS, BLOCK_M)
    token, split, splits = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(0) % BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)
    channel = tl.arange(0, padded(DIM))
    mask = (head < HEADS)[:, None] & (channel < DIM)[None, :]
    scale = DIM**-0.5 * LOG2_E
    acc, row_max, row_sum = init_softmax(BLOCK_M, DIM)
    row_max = tl.where(split == 0, tl.load(Sinks + head, head < HEADS, 0.0) * LOG2_E, row_max)
    row_sum += (split == 0).to(tl.float32)
    pdl_wait()
    pdl_launch_dependents()
    queries = tl.load(Queries + (token * HEADS + head[:, None]) * DIM + channel[None, :], mask, 0.0)
    length, row = tl.load(Positions + token).to(tl.int32) + 1, tl.load(Rows + token) * table_width

    for start in range(tl.maximum(length - WINDOW_SIZE, 0) + split * BLOCK_N, length, splits * BLOCK_N):
        index = start + tl.arange(0, BLOCK_N)
        kv = load_vectors(Window, WindowTable + row, index, index < length, queries.dtype, WINDOW_LAYOUT)
        visible = (index < length)[None, :]
        acc, row_max, row_sum = attend_tile(queries, kv, kv, visible, scale, acc, row_max, row_sum)
    if Entries is not None:
        count = length // RATIO if Chosen is None else tl.minimum(length // RATIO, TOP_K)
        for start in range((splits - 1 - split) * BLOCK_N, count, splits * BLOCK_N):
            index = start + tl.arange(0, BLOCK_N)
            entries = index if Chosen is None else tl.load(Chosen + token * TOP_K + index, index < count, 0)
            kv = load_vectors(Entries, EntryTable + row, entries, index < count, queries.dtype, ENTRY_LAYOUT)
            visible = (index < count)[None, :]
            acc, row_max, row_sum = attend_tile(queries, kv, kv, visible, scale, acc, row_max, row_sum)

    part = (token * HEADS + head) * splits + split
    row_sum = tl.maximum(row_sum, 1e-30)
    tl.store(Out + part[:, None] * DIM + channel[None, :], acc / row_sum[:, None], mask)
    if Lse is not None:
        tl.store(Lse + part, row_max + tl.log2(row_sum), head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _merge(Parts: tl.tensor, Lse: tl.tensor, Out: tl.tensor, splits: int, DIM: tl.constexpr) -> None:
    query = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    channel, split = tl.arange(0, padded(DIM)), tl.arange(0, MAX_SPLITS)
    pdl_relay(tl.num_programs(0))
    lse = tl.load(Lse + query * splits + split, split < splits, NO_SCORE)
    row_max, acc = tl.max(lse), tl.zeros(channel.shape, tl.float32)
    for first in range(0, splits, 8):
        for i in tl.static_range(8):  # unrolled, so that these loads are all in flight at once
            part, mask = query * splits + first + i, first + i < splits
            values = tl.load(Parts + part * DIM + channel, mask & (channel < DIM), 0.0)
            acc += tl.exp2(tl.load(Lse + part, mask, NO_SCORE) - row_max) * values.to(tl.float32)
    tl.store(Out + query * DIM + channel, acc / tl.sum(tl.exp2(lse - row_max)), channel < DIM)


@kernel_for(attend_reference)
def attend(queries: Tensor, sinks: Tensor, memory: Memory) -> Tensor:
    """A generated token is always split in the same way, however large its batch, and a prompt's never."""
    tokens, top_k = memory.window.tokens, 0 if memory.chosen is None else memory.chosen.shape[1]
    unbounded = memory.compressed is not None and not top_k
    splits = 4 if unbounded else min(triton.cdiv(memory.window_size + top_k, SPLIT_ENTRIES), MAX_SPLITS.value)
    prefilled = decoded = None
    if tokens.prefills:
        prefilled = _launch(queries, sinks, memory, tokens.prefills.positions, splits=1)
    if tokens.decodes:
        positions = tokens.decodes.positions.flatten().contiguous()
        decoded = _launch(queries[: len(positions)], sinks, memory, positions, splits)
    return tokens.overlay(prefilled, decoded)


def _launch(queries: Tensor, sinks: Tensor, memory: Memory, positions: Tensor, splits: int) -> Tensor:
    tokens, heads, dim = queries.shape
    window, size, compressed, chosen = memory
    layout, out = window.store.layout, torch.empty_like(queries)
    top_k = 0 if chosen is None else chosen.shape[1]
    parts, lse = out, None
    if splits > 1:
        parts, lse = out.new_empty(tokens, heads, splits, dim), sinks.new_empty(tokens, heads, splits)
    store = compressed.store if compressed else None
    arguments = (
        queries, sinks, window.tokens.rows, positions, window.pages, window.store.table,
        compressed and compressed.pages, store and store.table, chosen, parts, lse,
        window.store.table.stride(0), heads, size, store and store.stride, top_k, layout,
        store and store.layout,
    )  # fmt: skip
    plain = queries.itemsize == 2 and not (layout.bits or layout.fp8_channels)
    if plain and is_hopper() and dim == hopper.DIM.value and heads % hopper.BLOCK.value == 0:
        grid = (tokens * heads // hopper.BLOCK.value, splits)
        hopper.attend_split[grid](*arguments, num_warps=8, launch_pdl=True)
    else:
        # Entries that are wider or must be unpacked leave registers and shared memory for fewer of them.
        block_n, warps, stages = (32, 8 if tokens <= 4 else 4, 3) if plain else (16, 8, 2)
        _attend[tokens * triton.cdiv(heads, 16), splits](
            *arguments, 16, block_n, num_warps=warps, num_stages=stages, launch_pdl=dependent_launch()
        )
    if splits > 1:
        _merge[tokens, heads](parts, lse, out, splits, dim, num_warps=2, launch_pdl=dependent_launch())
    return out

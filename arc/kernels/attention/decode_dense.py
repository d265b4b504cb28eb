"""Decode attention over pages of exact or e4m3 slots."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention import slots
from arc.kernels.attention.decode_merge import merge
from arc.kernels.attention.decode_plan import (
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
from arc.kernels.attention.softmax import attention_reference, init_softmax, weigh_tile
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import (
    LOG2_E,
    dependent_launch,
    kernel_for,
    ordered_sum,
    pdl_launch_dependents,
    pdl_wait,
)
from arc.types.layouts import DENSE_TILE

TILE = DENSE_TILE
PROGRAMS = 2112  # over all KV heads, that fill the GPU


def dense_attention_reference(
    queries: Tensor, storage: Tensor, table: Tensor, page_size: int, reads: Reads, splits: Splits,
    scale: float,
) -> Tensor:  # fmt: skip
    out = torch.zeros_like(queries).unflatten(0, reads.positions.shape)
    for i, (row, begins, ends) in enumerate(zip(reads.rows, reads.begins, reads.ends, strict=True)):
        if ends[-1] > 0:
            seen = torch.arange(int(begins[0]), int(ends[-1]), device=queries.device)
            pages = table[row, seen // page_size].long()
            kv = slots.widen(storage[pages * page_size + seen % page_size], queries.dtype)
            visible = (seen >= begins[:, None]) & (seen < ends[:, None])
            out[i] = attention_reference(queries.view_as(out)[i], kv, visible, scale)
    return out.flatten(0, 1)


@SlowToCompile
@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["Begins", "Ends"])
def _dense_splits(
    Queries: tl.tensor, Storage: tl.tensor, Table: tl.tensor, Begins: tl.tensor, Ends: tl.tensor,
    Work: tl.tensor, Claimed: tl.tensor, Outs: tl.tensor, Lse: tl.tensor, scale: float, capacity: int,
    table_width: tl.int64, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK_M: tl.constexpr = slots.padded(QUERIES * GROUP)
    head, part = tl.program_id(0), tl.program_id(1)
    sequence, row, first, end = split_at(Work, part, capacity)
    spare = has_spare_splits(Work, tl.num_programs(1), capacity)
    scale *= LOG2_E
    pdl_wait()
    pdl_launch_dependents()
    # Hoisting out of this loop would take registers, and e4m3 has none to spare.
    while tl.condition(first < end, disable_licm=True):
        token, query = columns_of(sequence, head, BLOCK_M, QUERIES, KV_HEADS, GROUP)
        begins, ends = tl.load(Begins + token).to(tl.int32), tl.load(Ends + token).to(tl.int32)
        queries = slots.without_repeats(tl.load(Queries + query[:, None] * DIM + slots.channels(DIM)), DIM)
        if Storage.dtype.element_ty == tl.uint8:  # e4m3 widens to float16 in one instruction, unlike bfloat16
            queries = queries.to(tl.float16)
        lowest, highest, Row = tl.min(begins), tl.max(ends), Table + row * table_width
        acc, row_max, _ = init_softmax(BLOCK_M, DIM)
        row_sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)  # added up once, since that takes barriers
        for start in range(first * TILE, tl.minimum(end * TILE, highest), BLOCK_N):
            position = start + tl.arange(0, BLOCK_N)
            mask = (position >= lowest) & (position < highest)
            if PAGE >= BLOCK_N:
                slot = tl.load(Row + start // PAGE).to(tl.int64) * PAGE + start % PAGE + tl.arange(0, BLOCK_N)
            else:
                slot = tl.load(Row + position // PAGE, mask, 0).to(tl.int64) * PAGE + position % PAGE
            Keys = slots.keys_at(Storage, slot, head, KV_HEADS, DIM)
            keys, values = slots.load_pair(Keys, mask[:, None], queries.dtype, DIM)
            visible = (position[None, :] >= begins[:, None]) & (position[None, :] < ends[:, None])
            acc, row_max, alpha, probs = weigh_tile(queries, keys, values, visible, scale, acc, row_max)
            row_sums = row_sums * alpha[:, None] + probs
        store_partial(Outs, Lse, part, acc, row_max, ordered_sum(row_sums), QUERIES * GROUP, DIM)
        part = next_part(Claimed, spare)
        sequence, row, first, end = split_at(Work, part, capacity)


@kernel_for(dense_attention_reference)
def dense_attention(
    queries: Tensor, storage: Tensor, table: Tensor, page_size: int, reads: Reads, splits: Splits,
    scale: float,
) -> Tensor:  # fmt: skip
    _, heads, dim = queries.shape
    kv_heads = storage.shape[1]
    partials = Partials.empty(queries, kv_heads, reads, len(splits.work))
    # 16 kB of keys at once, but no fewer than `tl.dot` takes.
    block_n = max(16, min(TILE, 16384 // (triton.next_power_of_2(dim) * queries.itemsize)))
    num_warps = 4 if dim > 256 else 2
    _dense_splits[kv_heads, min(len(splits.work), PROGRAMS // kv_heads)](
        queries, storage, table, reads.begins, reads.ends, splits.work, claims(queries.device, kv_heads),
        *partials, scale, len(splits.work), table.stride(0), reads.positions.shape[1], kv_heads,
        heads // kv_heads, dim, page_size, TILE, block_n, num_warps=num_warps, num_stages=3,
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return merge(queries, partials, reads, splits)

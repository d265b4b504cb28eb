"""The last kernel of decode attention, which merges the partial results of each query.

It is tested through `dense_attention` and `packed_attention`, against their references.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.decode_plan import EXACT_PARTS, Partials, Reads, Splits
from arc.kernels.attention.slots import channels
from arc.kernels.attention.softmax import init_softmax
from arc.kernels.dispatch import dependent_launch, pdl_launch_dependents, pdl_wait
from arc.kernels.kv_quant.codes import rotate

FLOATS_PER_LOAD = 4096  # how many a program loads at once


@triton.jit
def _fold(
    Outs: tl.tensor, Lse: tl.tensor, index: tl.tensor, mask: tl.tensor, row_max: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds the partials at `index` [columns, parts] into one online softmax, starting from `row_max`."""
    lse = tl.load(Lse + index, mask, float("-inf"))
    outs = tl.load(Outs + index[:, :, None] * DIM + channels(DIM)[None, :, :], mask[:, :, None], 0.0)
    outs = outs.to(tl.float32)
    row_max = tl.maximum(row_max, tl.max(lse, 1))
    shares = tl.exp2(lse - row_max[:, None])
    return tl.sum(outs * shares[:, :, None], 1), row_max, tl.sum(shares, 1)


@triton.jit(do_not_specialize=["exact_parts", "queries"])
def _merge(
    Outs: tl.tensor, Lse: tl.tensor, Ranges: tl.tensor, Gains: tl.tensor, Out: tl.tensor, exact_parts: int,
    queries: int, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Merges one KV head of one query. With or without drafts it is the same code, and so the same order."""
    head, token = tl.program_id(0), tl.program_id(1)
    sequence, member = token // queries, tl.arange(0, triton.next_power_of_2(GROUP))
    column = (head * queries + token % queries) * GROUP + member[:, None] % GROUP
    stride = KV_HEADS * GROUP * queries.to(tl.int64)
    first, count = exact_parts + tl.load(Ranges + 3 * sequence), tl.load(Ranges + 3 * sequence + 1)
    # A split's place in a block follows from its position, wherever the sequence's window starts.
    skipped = tl.load(Ranges + 3 * sequence + 2) % BLOCK
    if Gains is not None:
        signs = tl.load(Gains + (2 * head + 1) * DIM + channels(DIM))
    pdl_wait()
    pdl_launch_dependents()

    acc, row_max, row_sum = init_softmax(member.shape[0], DIM)
    if Gains is not None:
        part = tl.arange(0, EXACT_PARTS)[None, :]
        exact_index = (sequence * EXACT_PARTS + part) * stride + column
        exact_acc, exact_max, exact_sum = _fold(Outs, Lse, exact_index, part >= 0, row_max, DIM)
        row_max = exact_max
    for start in range(-skipped, count, BLOCK):
        split = start + tl.arange(0, BLOCK)[None, :]
        index, mask = (first + split) * stride + column, (split >= 0) & (split < count)
        split_acc, new_max, split_sum = _fold(Outs, Lse, index, mask, row_max, DIM)
        alpha = tl.exp2(row_max - new_max)
        acc, row_max, row_sum = acc * alpha[:, None] + split_acc, new_max, row_sum * alpha + split_sum
    if Gains is not None:
        alpha = tl.exp2(exact_max - row_max)
        acc, row_sum = rotate(acc) * signs + exact_acc * alpha[:, None], row_sum + exact_sum * alpha
    acc /= tl.maximum(row_sum, 1e-30)[:, None]
    query = (token * KV_HEADS + head) * GROUP + member[:, None]
    tl.store(Out + query * DIM + channels(DIM), acc, member[:, None] < GROUP)


def merge(
    queries: Tensor, partials: Partials, reads: Reads, splits: Splits, gains: Tensor | None = None
) -> Tensor:
    """Merges the partials. With `gains`, exact parts come first, and the splits' results are rotated."""
    parts, kv_heads, _, dim = partials.outs.shape
    out, group = torch.empty_like(queries), queries.shape[1] // kv_heads
    block = max(1, FLOATS_PER_LOAD // (triton.next_power_of_2(group) * triton.next_power_of_2(dim)))
    _merge[kv_heads, len(queries)](
        *partials, splits.ranges, gains, out, parts - len(splits.work), reads.positions.shape[1], kv_heads,
        group, dim, block, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

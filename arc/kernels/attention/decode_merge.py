"""The last kernel of decode attention, which merges the partial results of each sequence.

It is tested through `dense_attention` and `packed_attention`, against their references.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.decode_plan import EXACT_PARTS, Partials, Reads, Splits, columns_of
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
    row_max = tl.maximum(row_max, tl.max(lse, 1))
    shares = tl.exp2(lse - row_max[:, None])
    return tl.sum(outs * shares[:, :, None], 1), row_max, tl.sum(shares, 1)


@triton.jit(do_not_specialize=["exact_parts"])
def _merge(
    Outs: tl.tensor, Lse: tl.tensor, Ranges: tl.tensor, Gains: tl.tensor, Out: tl.tensor,
    exact_parts: int, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1)
    _, query, mask = columns_of(sequence, head, COLUMNS, QUERIES, KV_HEADS, GROUP)
    column = head * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    first = exact_parts * tl.num_programs(1) + tl.load(Ranges + 2 * sequence)
    count = tl.load(Ranges + 2 * sequence + 1)
    if Gains is not None:
        signs = tl.load(Gains + (2 * head + 1) * DIM + channels(DIM))
    pdl_wait()
    pdl_launch_dependents()

    acc, row_max, row_sum = init_softmax(COLUMNS, DIM)
    if Gains is not None:
        part = tl.arange(0, EXACT_PARTS)[None, :]
        exact_index = (sequence * exact_parts + part) * KV_HEADS * COLUMNS + column
        exact_acc, exact_max, exact_sum = _fold(Outs, Lse, exact_index, part < exact_parts, row_max, DIM)
        row_max = exact_max
    for start in range(0, count, BLOCK):
        split = start + tl.arange(0, BLOCK)[None, :]
        index = (first + split) * KV_HEADS * COLUMNS + column
        split_acc, new_max, split_sum = _fold(Outs, Lse, index, split < count, row_max, DIM)
        alpha = tl.exp2(row_max - new_max)
        acc, row_max, row_sum = acc * alpha[:, None] + split_acc, new_max, row_sum * alpha + split_sum
    if Gains is not None:
        alpha = tl.exp2(exact_max - row_max)
        acc, row_sum = rotate(acc) * signs + exact_acc * alpha[:, None], row_sum + exact_sum * alpha
    acc /= tl.maximum(row_sum, 1e-30)[:, None]
    tl.store(Out + query[:, None] * DIM + channels(DIM), acc, mask[:, None])


def merge(
    queries: Tensor, partials: Partials, reads: Reads, splits: Splits, gains: Tensor | None = None
) -> Tensor:
    """Merges the partials. With `gains`, exact parts come first, and the splits' results are rotated."""
    parts, kv_heads, columns, dim = partials.outs.shape
    sequences, per_sequence = reads.positions.shape
    out = torch.empty_like(queries)
    exact_parts = (parts - len(splits.work)) // sequences
    block = max(1, FLOATS_PER_LOAD // (columns * triton.next_power_of_2(dim)))
    _merge[kv_heads, sequences](
        *partials, splits.ranges, gains, out, exact_parts, per_sequence, kv_heads,
        queries.shape[1] // kv_heads, columns, dim, block, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

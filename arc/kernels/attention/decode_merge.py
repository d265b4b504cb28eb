"""The last kernel of decode attention, which merges the partial results of each query.

It is tested through `dense_attention` and `packed_attention`, against their references.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.decode_plan import EXACT_PARTS, Partials, Reads, Splits, claims
from arc.kernels.attention.slots import channels, padded
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import NO_SCORE, dependent_launch, pdl_launch_dependents, pdl_wait
from arc.kernels.kv_quant.codes import rotate

UNROLL = tl.constexpr(8)  # partials whose loads are in flight at once


@triton.jit
def _fold(
    Outs: tl.tensor, Lse: tl.tensor, index: tl.tensor, listed: tl.tensor, acc: tl.tensor, row_max: tl.tensor,
    row_sum: tl.tensor, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds the partial at `index` [columns, 1] to an online softmax. If not `listed`, it changes no bit."""
    lse = tl.load(Lse + index, listed, float("-inf"))
    out = tl.load(Outs + index * DIM + channels(DIM), listed, 0.0).to(tl.float32)
    new_max = tl.maximum(row_max, lse)
    alpha, share = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
    return tl.fma(out, share, acc * alpha), new_max, tl.fma(row_sum, alpha, share)


@SlowToCompile
@triton.jit(do_not_specialize=["exact_parts", "queries"])
def _merge(
    Outs: tl.tensor, Lse: tl.tensor, Ranges: tl.tensor, Claimed: tl.tensor, Gains: tl.tensor, Out: tl.tensor,
    exact_parts: int, queries: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Merges one KV head of one query. With or without drafts it is the same code, and so the same order."""
    head, token = tl.program_id(0), tl.program_id(1)
    sequence, member = token // queries, tl.arange(0, triton.next_power_of_2(GROUP))[:, None]
    column = (head * queries + token % queries) * GROUP + member % GROUP
    stride = KV_HEADS * GROUP * queries.to(tl.int64)
    first, count = exact_parts + tl.load(Ranges + 2 * sequence), tl.load(Ranges + 2 * sequence + 1)
    if Gains is not None:
        signs = tl.load(Gains + (2 * head + 1) * DIM + channels(DIM))
    pdl_wait()
    pdl_launch_dependents()
    tl.store(Claimed + head, 0, token == 0)

    acc = tl.zeros([member.shape[0], padded(DIM)], tl.float32)
    row_max, row_sum = tl.full(member.shape, NO_SCORE, tl.float32), tl.zeros(member.shape, tl.float32)
    if Gains is not None:
        exact_acc = acc
        for part in tl.static_range(EXACT_PARTS):
            index = (sequence * EXACT_PARTS + part) * stride + column
            exact_acc, row_max, row_sum = _fold(Outs, Lse, index, True, exact_acc, row_max, row_sum, DIM)
        exact_max = row_max
    for start in range(0, count, UNROLL):
        for i in tl.static_range(UNROLL):
            index = (first + start + i) * stride + column
            acc, row_max, row_sum = _fold(Outs, Lse, index, start + i < count, acc, row_max, row_sum, DIM)
    if Gains is not None:
        acc = rotate(acc) * signs + exact_acc * tl.exp2(exact_max - row_max)
    query = (token * KV_HEADS + head) * GROUP + member
    tl.store(Out + query * DIM + channels(DIM), acc * (1 / tl.maximum(row_sum, 1e-30)), member < GROUP)


def merge(
    queries: Tensor, partials: Partials, reads: Reads, splits: Splits, gains: Tensor | None = None
) -> Tensor:
    """Merges the partials. With `gains`, exact parts come first, and the splits' results are rotated."""
    parts, kv_heads, _, dim = partials.outs.shape
    out, group = torch.empty_like(queries), queries.shape[1] // kv_heads
    # With a warp for each query head, no warp waits for another.
    _merge[kv_heads, len(queries)](
        *partials, splits.ranges, claims(out.device, kv_heads), gains, out, parts - len(splits.work),
        reads.positions.shape[1], kv_heads, group, dim, num_warps=min(8, triton.next_power_of_2(group)),
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

"""Grouping rows by the matrix that they meet: an expert's, or an adapter's."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait


class Routes(NamedTuple):
    """Which of a stack of matrices each output row uses. Output row r reads input row r // fan_out."""

    experts: Tensor  # per block; one past the last stands for none, and its outputs are not written
    spans: Tensor | None  # [blocks, 2]: its range of `order`; without them, block r is output row r alone
    order: Tensor | None
    stacked: int  # how many matrices there are
    fan_out: int = 1


def sort_routes_reference(chosen: Tensor, stacked: int, block_m: int) -> Routes:
    """Sorts rows by their `chosen` matrix, from 0 to `stacked`, into blocks of at most `block_m`."""
    blocks, first = [], 0
    for matrix, end in enumerate(chosen.bincount(minlength=stacked + 1).cumsum(0).tolist()):
        count = end // block_m - first // block_m + 1
        blocks += [(matrix, first + block * block_m, end) for block in range(count)]
        first = end
    table = chosen.new_tensor(blocks, dtype=torch.int32)
    return Routes(
        table[:, 0].contiguous(), table[:, 1:].contiguous(), chosen.argsort(stable=True).int(), stacked
    )


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["Chosen"])
def _sort_pairs(
    Chosen: tl.tensor, Experts: tl.tensor, Spans: tl.tensor, Order: tl.tensor, pairs: int,
    BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts the pairs by expert and cuts them into blocks, with a program per expert and one for none.

    With n pairs ahead, expert e starts at block n // BLOCK_M + e. That leaves some blocks empty, and needs no
    sum over the other experts' blocks.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait()
    pdl_launch_dependents()
    ahead = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        ahead += tl.load(Chosen + start + lane, start + lane < pairs, expert) < expert
    first = tl.sum(ahead)
    end = first
    for start in range(0, pairs, BLOCK):
        mine = tl.load(Chosen + start + lane, start + lane < pairs, -1) == expert
        tl.store(Order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, start + lane, mine)
        end += tl.sum(mine.to(tl.int32))
    blocks = end // BLOCK_M - first // BLOCK_M + 1
    for start in range(0, blocks, BLOCK):
        block, mask = first // BLOCK_M + expert + start + lane, start + lane < blocks
        tl.store(Experts + block, expert, mask)
        tl.store(Spans + 2 * block, first + (start + lane) * BLOCK_M, mask)
        tl.store(Spans + 2 * block + 1, end, mask)


@kernel_for(sort_routes_reference)
def sort_routes(chosen: Tensor, stacked: int, block_m: int) -> Routes:
    pairs = len(chosen)
    blocks = pairs // block_m + stacked + 1
    owners, spans, order = (chosen.new_empty(n, dtype=torch.int32) for n in (blocks, (blocks, 2), pairs))
    block = 1024 if pairs <= 2048 else 8192
    _sort_pairs[(stacked + 1,)](
        chosen, owners, spans, order, pairs, block_m, block, num_warps=min(16, block // 256),
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return Routes(owners, spans, order, stacked)

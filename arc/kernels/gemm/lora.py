"""Adding each token's own LoRA to a projection's result: y + (x @ A.T) @ B.T.

Tokens are grouped by adapter, in blocks. `_shrink` multiplies a block by its A, and `_expand` by its B.

A token's bits do not depend on its block. As in `gemm`, K is cut into segments that are summed in order, and
the weights are the tensor cores' left operand, so that every batch takes the same instructions.

On Hopper both kernels start while the projection still runs. They bend the rule of `dependent_launch` twice:

- `_shrink` releases `_expand` before it waits. Until its own wait, `_expand` reads only the step's plan.
- An idle program leaves without waiting. The first program always waits, so no launch ends early.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait, prefetch
from arc.kernels.gemm import cublas
from arc.kernels.gemm.activation import silu_gate_reference, swiglu
from arc.kernels.gemm.cpu import matmul_reference
from arc.kernels.gemm.gemm import PROGRAMS
from arc.kernels.gemm.routes import Routes, sort_routes

ALIGNMENT = tl.constexpr(8)  # of each A in `Lora.weights`, in values
SEGMENT = tl.constexpr(1024)  # inputs
FEW_TOKENS = 256  # up to here an adapter's tokens seldom fill a larger block


class Lora(NamedTuple):
    """What the adapters in all slots add to one projection, each of whose parts has its own A and B."""

    weights: Tensor  # flat: an A [rank, inputs] is followed by its scaled and transposed B [rank, width]
    table: Tensor  # int64 [slots, parts, 2]: where each A starts, and its rank, which is 0 if there is none
    widths: tuple[int, ...]  # of the parts
    max_rank: int


class TokenGroups(NamedTuple):
    """A pass's tokens, grouped by the slots of their adapters."""

    slots: Tensor  # [tokens]
    routes: Routes
    block_m: int

    @classmethod
    def of(cls, slots: Tensor, last_slot: int) -> "TokenGroups":
        block_m = 16 if len(slots) <= FEW_TOKENS else 64
        return cls(slots, sort_routes(slots, last_slot, block_m), block_m)


def add_lora_reference(x: Tensor, y: Tensor, lora: Lora, groups: TokenGroups, gated: bool = False) -> Tensor:
    """Adds to `y`, which the kernel before made from `x`. Returns `y`; or if `gated`, only its SwiGLU."""
    y, inputs = y.clone() if gated else y, x.shape[1]
    for slot in groups.slots.unique().tolist():
        (tokens,) = torch.where(groups.slots == slot)
        for part, (start, rank) in zip(y.split(list(lora.widths), 1), lora.table[slot].tolist(), strict=True):
            if rank:
                pair = lora.weights[start : start + rank * (inputs + part.shape[1])]
                a, b = (each.view(rank, -1) for each in pair.tensor_split([rank * inputs]))
                update = matmul_reference(x[tokens], a).float() @ b.float()
                part[tokens] = (part[tokens] + update).to(y.dtype)
    return silu_gate_reference(y) if gated else y


@triton.jit
def _load_block(Slots: tl.tensor, Spans: tl.tensor, Order: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The program's slot, its tokens, their mask, and whether there are any."""
    block = tl.program_id(2)
    start, stop = tl.load(Spans + 2 * block), tl.load(Spans + 2 * block + 1)
    place = start + tl.arange(0, BLOCK_M)
    token = tl.load(Order + place, place < stop, 0).to(tl.int64)
    return tl.load(Slots + block), token, place < stop, start < stop


@triton.jit
def _load_entry(Table: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Where a part's A starts, and its rank."""
    return tl.multiple_of(tl.load(Table + 2 * part), ALIGNMENT), tl.load(Table + 2 * part + 1).to(tl.int32)


@triton.jit
def _is_first_program() -> tl.tensor:
    return tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0


@triton.jit(do_not_specialize=["table_stride"])
def _shrink(
    X: tl.tensor, Weights: tl.tensor, Table: tl.tensor, Slots: tl.tensor, Spans: tl.tensor, Order: tl.tensor,
    Shrunk: tl.tensor, table_stride: int, K: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr,
    SPLIT_K: tl.constexpr, EARLY: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    SEGMENTS: tl.constexpr = triton.cdiv(K, SEGMENT) // SPLIT_K  # of each program
    part, first_row = tl.program_id(0) // (RANK // BLOCK_R), tl.program_id(0) % (RANK // BLOCK_R) * BLOCK_R
    split, row, k = tl.program_id(1), first_row + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_K)[None, :]
    if not EARLY:
        pdl_wait()
    pdl_launch_dependents()
    slot, token, mask, filled = _load_block(Slots, Spans, Order, BLOCK_M)
    start, rank = _load_entry(Table + slot * table_stride, part)
    busy = filled & (first_row < rank)
    if not (busy | _is_first_program()):
        return
    A, Inputs = Weights + start + row[:, None] * K + k, X + token[:, None] * K + k
    total = tl.zeros([BLOCK_R, BLOCK_M], tl.float32)
    for segment in range(split * SEGMENTS, tl.where(busy, (split + 1) * SEGMENTS, 0)):
        acc = tl.zeros_like(total)
        for step in range(tl.cdiv(tl.minimum(K - segment * SEGMENT, SEGMENT), BLOCK_K)):
            first = segment * SEGMENT + step * BLOCK_K
            k_mask = k >= 0 if K % BLOCK_K == 0 else first + k < K
            a = tl.load(A + first, (row < rank)[:, None] & k_mask, 0.0)
            x = tl.load(Inputs + first, mask[:, None] & k_mask, 0.0)
            acc = tl.dot(a, tl.trans(x), acc, input_precision="ieee")
        total += acc
    pdl_wait()
    tl.store(
        Shrunk + ((token[None, :] * PARTS + part) * SPLIT_K + split) * RANK + row[:, None],
        total,
        mask[None, :],
    )


@triton.jit
def _update(
    Shrunk: tl.tensor, mask: tl.tensor, B: tl.tensor, rank: tl.tensor, width: tl.tensor, column: tl.tensor,
    RANK: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """What one part adds to a tile: [tokens, columns]. `Shrunk` points at each token's sums for that part."""
    acc = tl.zeros([column.shape[0], mask.shape[0]], tl.float32)
    for first_row in tl.range(0, rank, BLOCK_R, num_stages=1):
        row = first_row + tl.arange(0, BLOCK_R)
        b_mask = (row < rank)[:, None] & (column < width)[None, :]
        b = tl.load(B + row[:, None] * width + column[None, :], b_mask, 0.0)
        shrunk = tl.zeros([mask.shape[0], BLOCK_R], tl.float32)
        for split in tl.static_range(SPLIT_K):
            shrunk += tl.load(Shrunk[:, None] + split * RANK + row[None, :], mask[:, None], 0.0)
        acc = tl.dot(tl.trans(b), tl.trans(shrunk.to(b.dtype)), acc, input_precision="ieee")
    return tl.trans(acc)


@triton.jit
def _prefetch_tile(B: tl.tensor, rank: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr) -> None:
    """Prefetches the first rows of the program's columns of B."""
    if rank > 0:
        row = tl.minimum(tl.arange(0, 64), rank - 1)[:, None]
        column = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N // 64) * 64, width - 1)
        prefetch(B + row * width + column[None, :])


@triton.jit(do_not_specialize=["table_stride"])
def _expand(
    Y: tl.tensor, Out: tl.tensor, Weights: tl.tensor, Table: tl.tensor, Slots: tl.tensor, Spans: tl.tensor,
    Order: tl.tensor, Shrunk: tl.tensor, table_stride: int, K: tl.constexpr, EDGES: tl.constexpr,
    RANK: tl.constexpr, SPLIT_K: tl.constexpr, EARLY: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Part p has the columns from EDGES[p] to EDGES[p + 1]. If gated, a program has a tile of each."""
    PARTS: tl.constexpr = len(EDGES) - 1
    part, column = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    edge, width = 0, EDGES[1]
    for later in tl.static_range(1, 1 if GATED else PARTS):
        edge = tl.where(part == later, EDGES[later], edge)
        width = tl.where(part == later, EDGES[later + 1] - EDGES[later], width)
    slot, token, mask, filled = _load_block(Slots, Spans, Order, BLOCK_M)
    Table += slot * table_stride
    start, rank = _load_entry(Table, part)
    busy = filled & (tl.program_id(0) * BLOCK_N < width)
    if not GATED:
        busy &= rank > 0
    if not (busy | _is_first_program()):
        return
    B = Weights + start + rank * K
    if EARLY:
        _prefetch_tile(B, rank, width, BLOCK_N)
    if GATED:
        up_start, up_rank = _load_entry(Table, 1)
        UpB = Weights + up_start + up_rank * K
        if EARLY:
            _prefetch_tile(UpB, up_rank, width, BLOCK_N)
    pdl_wait()
    pdl_launch_dependents()
    Shrunk += (token * PARTS + part) * SPLIT_K * RANK
    Y += token[:, None] * EDGES[PARTS] + edge + column[None, :]
    y_mask = mask[:, None] & (column < width)[None, :]
    y = tl.load(Y, y_mask, 0.0)
    if GATED:
        up = tl.load(Y + width, y_mask, 0.0)
    y = (y + _update(Shrunk, mask, B, rank, width, column, RANK, SPLIT_K, BLOCK_R)).to(y.dtype)
    if GATED:
        up += _update(Shrunk + SPLIT_K * RANK, mask, UpB, up_rank, width, column, RANK, SPLIT_K, BLOCK_R)
        tl.store(Out + token[:, None] * width + column[None, :], swiglu(y, up, y.dtype, None), y_mask)
    else:
        tl.store(Y, y, y_mask)


@kernel_for(add_lora_reference)
def add_lora(x: Tensor, y: Tensor, lora: Lora, groups: TokenGroups, gated: bool = False) -> Tensor:
    assert y.is_contiguous()
    (tokens, inputs), parts, block_m, routes = x.shape, len(lora.widths), groups.block_m, groups.routes
    # `x` may be read without waiting if it is older than the kernel before, and that kernel is Arc's own.
    early = x.is_contiguous() and tokens < cublas.MIN_TOKENS
    block_r = min(max(16, triton.next_power_of_2(lora.max_rank)), 64)
    rank_tiles, blocks = triton.cdiv(lora.max_rank, block_r), len(routes.experts)
    rank = rank_tiles * block_r
    # While tiles alone would leave the GPU idle, each segment has a program of its own.
    is_idle = tokens <= FEW_TOKENS or blocks * parts * rank_tiles <= PROGRAMS
    split_k = triton.cdiv(inputs, SEGMENT.value) if is_idle else 1
    shrunk = x.new_empty(tokens, parts, split_k, rank, dtype=torch.float32)
    shared = (lora.weights, lora.table, routes.experts, routes.spans, routes.order, shrunk)
    stride = lora.table.stride(0)
    _shrink[parts * rank_tiles, split_k, blocks](
        x.contiguous(), *shared, stride, inputs, parts, rank, split_k, early, block_m, block_r,
        32 if x.dtype == torch.float32 else 128, num_stages=4 if block_m + block_r <= 96 else 3,
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    out, block_n = y.new_empty(tokens, lora.widths[0]) if gated else y, 128
    _expand[triton.cdiv(max(lora.widths), block_n), 1 if gated else parts, blocks](
        y, out, *shared, stride, inputs, tuple(accumulate(lora.widths, initial=0)), rank, split_k, early,
        gated, block_m, block_r, block_n, num_warps=4 if block_m == 16 else 8, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

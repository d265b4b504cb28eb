"""How one decode step's reading is shared out. It is planned once, on the device, for all layers.

Every sequence is cut into splits at the same positions, so the order of its sums owes nothing to its batch.
A split leaves a partial result, and `decode_merge` combines them.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import channels
from arc.kernels.dispatch import kernel_for

MAX_QUERIES = 512  # in one launch, which bounds the partial results' memory
EXACT_PARTS = tl.constexpr(4)  # programs that share one sequence's exact window
NO_PART = tl.constexpr(2**28)  # beyond any capacity


class Reads(NamedTuple):
    """What each query sees. A sequence's queries are neighbours, at rising positions."""

    rows: Tensor  # [sequences]
    positions: Tensor  # [sequences, queries]; -1 in a padding row, which sees nothing
    begins: Tensor  # the first position in the query's window
    ends: Tensor  # pages hold the positions below this one, and the row's exact ring the rest


def split_size(position: int, shortest: int) -> int:
    """The tokens in the split that starts here.

    A lone sequence waits for its longest split, and a large batch pays for each one. So they start short, and
    grow only once there are enough to fill the GPU.
    """
    if position < 1024:
        return shortest
    return 256 if position < 2048 else max(512, 2 ** (position.bit_length() - 1) // 32)


class Cuts(NamedTuple):
    """Where splits end, in tiles of the kernel that reads them."""

    tile: int  # its tokens
    edges: Tensor  # [splits + 1]
    owners: Tensor  # [tiles]: the split of each

    @classmethod
    def of(cls, tile: int, tokens: int, device: torch.device, shortest: int) -> "Cuts":
        positions = [0]
        while positions[-1] < tokens:
            positions.append(positions[-1] + split_size(positions[-1], shortest))
        edges = torch.tensor(positions) // tile
        return cls(tile, edges.int().to(device), torch.repeat_interleave(edges.diff()).int().to(device))


class Splits(NamedTuple):
    work: Tensor  # [capacity, 4]: (sequence, its row, first tile, end tile); empty ones come last
    ranges: Tensor  # [sequences, 2]: (its first entry of `work`, their count)


class Partials(NamedTuple):
    """Attention's result per part, KV head and column: one query head of one of a sequence's queries."""

    outs: Tensor  # [parts, kv_heads, columns, dim], normalised
    lse: Tensor  # [parts, kv_heads, columns]: the scores' log-sum-exp, in base 2

    @classmethod
    def empty(cls, queries: Tensor, kv_heads: int, reads: Reads, parts: int) -> "Partials":
        _, heads, dim = queries.shape
        columns = reads.positions.shape[1] * heads // kv_heads
        # float16 could overflow in TurboQuant's rotated basis.
        dtype = torch.bfloat16 if queries.dtype == torch.bfloat16 else torch.float32
        outs = queries.new_empty(parts, kv_heads, columns, dim, dtype=dtype)
        return cls(outs, outs.new_empty(parts, kv_heads, columns, dtype=torch.float32))


def plan_splits_reference(reads: Reads, cuts: Cuts) -> Splits:
    """Lists the splits that each sequence reads, trimmed to the tiles that it reads of them."""
    edges, owners = cuts.edges.tolist(), cuts.owners.tolist()
    work: list[tuple[int, ...]] = []
    ranges = []
    for sequence, row in enumerate(reads.rows.tolist()):
        first = int(reads.begins[sequence, 0]) // cuts.tile
        end = triton.cdiv(int(reads.ends[sequence, -1]), cuts.tile)
        splits = range(owners[first], owners[end - 1] + 1) if first < end else range(0)
        ranges.append((len(work), len(splits)))
        work += [(sequence, row, max(first, edges[i]), min(end, edges[i + 1])) for i in splits]
    listed = cuts.edges.new_zeros(len(ranges) * (len(edges) - 1), 4)
    listed[: len(work)] = listed.new_tensor(work).view(-1, 4)
    return Splits(listed, listed.new_tensor(ranges))


@triton.jit(do_not_specialize=["sequences"], do_not_specialize_on_alignment=["Rows", "Begins", "Ends"])
def _plan_splits(
    Rows: tl.tensor, Begins: tl.tensor, Ends: tl.tensor, Edges: tl.tensor, Owners: tl.tensor, Work: tl.tensor,
    Ranges: tl.tensor, sequences: int, QUERIES: tl.constexpr, TILE: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    own, sequence = tl.program_id(0), tl.arange(0, BLOCK)
    firsts = tl.load(Begins + sequence * QUERIES, sequence < sequences, 0).to(tl.int32) // TILE
    ends = tl.cdiv(
        tl.load(Ends + sequence * QUERIES + QUERIES - 1, sequence < sequences, 0).to(tl.int32), TILE
    )
    lowest = tl.load(Owners + firsts, firsts < ends, 0)
    counts = tl.load(Owners + ends - 1, firsts < ends, -1) + 1 - lowest
    start, count = tl.sum(tl.where(sequence < own, counts, 0)), tl.sum(tl.where(sequence == own, counts, 0))
    split = tl.sum(tl.where(sequence == own, lowest, 0))
    first, end = tl.sum(tl.where(sequence == own, firsts, 0)), tl.sum(tl.where(sequence == own, ends, 0))
    tl.store(Ranges + 2 * own, start)
    tl.store(Ranges + 2 * own + 1, count)
    i = tl.arange(0, triton.next_power_of_2(SPLITS))
    Entries, mask = Work + 4 * (start + i), i < count
    tl.store(Entries, own, mask)
    tl.store(Entries + 1, tl.load(Rows + own), mask)
    tl.store(Entries + 2, tl.maximum(first, tl.load(Edges + split + i, mask, 0)), mask)
    tl.store(Entries + 3, tl.minimum(end, tl.load(Edges + split + i + 1, mask, 0)), mask)


@kernel_for(plan_splits_reference)
def plan_splits(reads: Reads, cuts: Cuts) -> Splits:
    (sequences, queries), most = reads.positions.shape, len(cuts.edges) - 1
    assert sequences <= MAX_QUERIES
    splits = Splits(cuts.edges.new_zeros(sequences * most, 4), cuts.edges.new_empty(sequences, 2))
    _plan_splits[(sequences,)](
        reads.rows, reads.begins, reads.ends, cuts.edges, cuts.owners, *splits, sequences, queries, cuts.tile,
        most, MAX_QUERIES,
    )  # fmt: skip
    return splits


@functools.cache
def claims(device: torch.device, kv_heads: int) -> Tensor:
    """For each KV head, the splits that `next_part` has handed out. The merge sets them back to zero."""
    return torch.zeros(kv_heads, dtype=torch.int32, device=device)


@triton.jit
def has_spare_splits(Work: tl.tensor, programs: tl.tensor, capacity: int) -> tl.tensor:
    """Whether there are more splits than so many programs start with."""
    _, _, first, end = split_at(Work, programs, capacity)
    return first < end


@triton.jit
def next_part(Claimed: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """The first part that no program of this KV head has. Splits vary too much to be dealt out ahead."""
    part = tl.full([], NO_PART, tl.int32)
    if spare:  # a small batch's merge would wait for claims that find nothing
        part = tl.num_programs(1) + tl.atomic_add(Claimed + tl.program_id(0), 1, sem="relaxed")
    return part


@triton.jit
def split_at(
    Work: tl.tensor, index: tl.tensor, capacity: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Loads a split: (sequence, its row, first tile, end tile). Beyond the `capacity` it is empty."""
    Split, listed = Work + 4 * index, index < capacity
    return (
        tl.load(Split, listed, 0), tl.load(Split + 1, listed, 0), tl.load(Split + 2, listed, 0),
        tl.load(Split + 3, listed, 0),
    )  # fmt: skip


@triton.jit
def store_partial(
    Outs: tl.tensor, Lse: tl.tensor, part: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    COLUMNS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the online softmax of the program's KV head, without its padding beyond COLUMNS."""
    column = tl.arange(0, acc.shape[0])
    row_sum = tl.maximum(row_sum, 1e-30)
    index = (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * COLUMNS + column
    tl.store(Lse + index, row_max + tl.log2(row_sum), column < COLUMNS)
    Out = Outs + index[:, None] * DIM + channels(DIM)
    tl.store(Out, acc * (1 / row_sum)[:, None], column[:, None] < COLUMNS)


@triton.jit
def columns_of(
    sequence: tl.tensor, head: tl.tensor, BLOCK_M: tl.constexpr, QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each column's token, and its index in [tokens * heads]. Padding repeats the first column."""
    column = tl.arange(0, BLOCK_M)
    column = tl.where(column < QUERIES * GROUP, column, 0)
    token = sequence * QUERIES + column // GROUP
    return token, (token * KV_HEADS + head) * GROUP + column % GROUP

"""How one decode step's reading is shared out. It is planned once, on the device, for all layers.

Each sequence's pages are cut into splits in proportion to its true length, so one long row among short
ones still fills the GPU. A split leaves a partial result, and `decode_merge` combines them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import channels
from arc.kernels.dispatch import kernel_for

# More would make one program's merge slower than the splits that it saves.
MAX_SPLITS = 64
EXACT_PARTS = tl.constexpr(4)  # the most programs that share one sequence's exact window


class Reads(NamedTuple):
    """What each query sees. A sequence's queries are neighbours, at rising positions."""

    rows: Tensor  # [sequences]
    positions: Tensor  # [sequences, queries]; -1 in a padding row, which sees nothing
    begins: Tensor  # the first position in the query's window
    ends: Tensor  # pages hold the positions below this one, and the row's exact ring the rest


class Splits(NamedTuple):
    work: Tensor  # [splits, 4]: (sequence, its row, first tile, end tile); unused splits are empty
    ranges: Tensor  # [sequences, 2]: (first split, number of splits)


class Partials(NamedTuple):
    """Attention's result per program, KV head and column: one query head of one of a sequence's queries."""

    outs: Tensor  # [programs, kv_heads, columns, dim], normalised
    lse: Tensor  # [programs, kv_heads, columns]: the scores' log-sum-exp, in base 2

    @classmethod
    def empty(cls, queries: Tensor, kv_heads: int, reads: Reads, parts: int) -> "Partials":
        _, heads, dim = queries.shape
        columns = triton.next_power_of_2(reads.positions.shape[1] * heads // kv_heads)
        outs = queries.new_empty(parts, kv_heads, columns, dim, dtype=torch.float32)
        return cls(outs, outs.new_empty(parts, kv_heads, columns))


def plan_splits_reference(reads: Reads, tile: int, target: int) -> Splits:
    """Cuts the reads into about `target` splits of whole tiles; a sequence that reads gets at least one."""
    firsts = (reads.begins[:, 0] // tile).tolist()
    ends = reads.ends[:, -1].tolist()
    sizes = [max(0, triton.cdiv(end, tile) - first) for first, end in zip(firsts, ends, strict=True)]
    work: list[tuple[int, ...]] = []
    ranges = []
    for sequence, (row, first, size) in enumerate(zip(reads.rows.tolist(), firsts, sizes, strict=True)):
        count = min(max(size * target // max(sum(sizes), 1), 1), size, MAX_SPLITS)
        ranges.append((len(work), count))
        for i in range(count):
            work.append((sequence, row, first + i * size // count, first + (i + 1) * size // count))
    work += [(0, 0, 0, 0)] * (_capacity(len(sizes), target) - len(work))
    return Splits(*(torch.tensor(x, dtype=torch.int32, device=reads.rows.device) for x in (work, ranges)))


def _capacity(sequences: int, target: int) -> int:
    return min(target + sequences, sequences * MAX_SPLITS)


@triton.jit(
    do_not_specialize=["sequences", "target"], do_not_specialize_on_alignment=["Rows", "Begins", "Ends"]
)
def _plan_splits(
    Rows: tl.tensor, Begins: tl.tensor, Ends: tl.tensor, Work: tl.tensor, Ranges: tl.tensor, sequences: int,
    target: int, QUERIES: tl.constexpr, TILE: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    split, sequence = tl.program_id(0), tl.arange(0, BLOCK)
    mask = sequence < sequences
    firsts = tl.load(Begins + sequence * QUERIES, mask, 0) // TILE
    sizes = tl.maximum(tl.cdiv(tl.load(Ends + sequence * QUERIES + QUERIES - 1, mask, 0), TILE) - firsts, 0)
    counts = tl.maximum(sizes * target // tl.maximum(tl.sum(sizes), 1), 1)
    counts = tl.minimum(tl.minimum(counts, sizes), MAX_SPLITS)
    starts = tl.cumsum(counts, 0) - counts
    tl.store(Ranges + 2 * sequence, starts, mask & (split == 0))
    tl.store(Ranges + 2 * sequence + 1, counts, mask & (split == 0))
    i, parts = split - starts, tl.maximum(counts, 1)
    fields = (
        sequence,
        tl.load(Rows + sequence, mask, 0),
        firsts + i * sizes // parts,
        firsts + (i + 1) * sizes // parts,
    )
    for field in tl.static_range(4):
        tl.store(Work + 4 * split + field, tl.sum(tl.where((i >= 0) & (i < counts), fields[field], 0)))


@kernel_for(plan_splits_reference)
def plan_splits(reads: Reads, tile: int, target: int) -> Splits:
    sequences, queries = reads.positions.shape
    work = reads.rows.new_empty(_capacity(sequences, target), 4, dtype=torch.int32)
    ranges = work.new_empty(sequences, 2)
    _plan_splits[(len(work),)](
        reads.rows, reads.begins, reads.ends, work, ranges, sequences, target, queries, tile, MAX_SPLITS,
        max(256, triton.next_power_of_2(sequences)),
    )  # fmt: skip
    return Splits(work, ranges)


@triton.jit
def split_at(Work: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Loads a split: (sequence, its row, first tile, end tile)."""
    Split = Work + 4 * index
    return tl.load(Split), tl.load(Split + 1), tl.load(Split + 2), tl.load(Split + 3)


@triton.jit
def store_partial(
    Outs: tl.tensor, Lse: tl.tensor, acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    COLUMNS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the online softmax of the program (KV head, part), without its padding beyond COLUMNS."""
    column = tl.arange(0, acc.shape[0])
    row_sum = tl.maximum(row_sum, 1e-30)
    index = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * COLUMNS + column
    tl.store(Lse + index, row_max + tl.log2(row_sum), column < COLUMNS)
    Out = Outs + index[:, None] * DIM + channels(DIM)
    tl.store(Out, acc * (1 / row_sum)[:, None], column[:, None] < COLUMNS)


@triton.jit
def columns_of(
    sequence: tl.tensor, head: tl.tensor, COLUMNS: tl.constexpr, QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each column's token, its index in [tokens * heads], and whether it is real rather than padding."""
    column = tl.arange(0, COLUMNS)
    mask = column < QUERIES * GROUP
    column = tl.where(mask, column, 0)
    token = sequence * QUERIES + column // GROUP
    return token, (token * KV_HEADS + head) * GROUP + column % GROUP, mask

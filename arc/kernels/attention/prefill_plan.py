"""Which keys the queries of a step's chunks read, and how they are cut into tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import has_large_shared_memory, is_hopper
from arc.types.layouts import EXACT_GRID

GRID = tl.constexpr(EXACT_GRID)


class Contexts(NamedTuple):
    """What a step's chunks read. Position p of one lies in slot `base + p`.

    With a `page`, that is its unpacked copy, and a query reads its exact window at `exact_base + p` instead.
    """

    spans: Tensor  # [chunks, 5]: (first query's place in the step, queries, first position, base, exact base)
    tiles: Tensor  # [tiles, 2]: (chunk, which run of `Tiling.queries` in it); negative is padding
    window: int | None
    page: int | None
    longest: int  # no chunk ends beyond this


class Tiling(NamedTuple):
    block_m: int  # queries times `heads`
    block_n: int  # keys
    num_warps: int
    num_stages: int
    max_registers: int | None = None
    heads: int = 1  # that share a KV head. Side by side they make a tile short, so less of it is masked

    @property
    def queries(self) -> int:
        return self.block_m // self.heads


def prefill_tiling(dim: int, group: int, dtype: torch.dtype) -> Tiling:
    """The tiling for `group` query heads per KV head."""
    if dtype == torch.float32:
        tiling = Tiling(32, 16, 4, 1)
    elif dim > 256:
        tiling = Tiling(64, 32, 8, 2) if has_large_shared_memory() else Tiling(32, 16, 4, 2)
    elif dim > 128:
        tiling = Tiling(128, 64, 8, 2) if is_hopper() else Tiling(64, 32, 4, 2)
    else:  # two programs fit a multiprocessor, and one's softmax runs while the other multiplies
        tiling = Tiling(128, 64, 8, 2, max_registers=128 if is_hopper() else None)
    return tiling._replace(heads=max(count for count in range(1, 9) if group % count == 0))


def exact_start(positions: Tensor, page: int, last_prompt: Tensor | None = None) -> Tensor:
    """Where each query's exact window starts: at the page before its own, or at a later point of the grid.

    A prefix hit resumes at such a point, with no exact tokens. None lies past the prompt's last position.
    """
    latest = positions if last_prompt is None else torch.minimum(positions, last_prompt)
    return torch.maximum(positions - positions % page - page, latest - latest % EXACT_GRID).clamp_min_(0)


@triton.jit
def exact_from(position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """As `exact_start`, within a prompt."""
    return tl.maximum(position - position % PAGE - PAGE, position - position % GRID)


@triton.jit
def tile_span(
    Spans: tl.tensor, Tiles: tl.tensor, QUERIES: tl.constexpr, START: tl.constexpr, STOP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's row of `Contexts.spans`, its first query's place, and its positions' start and end.

    It has only those from START to any STOP, which may be none.
    """
    # A chunk's last tiles see the most keys, so they start first.
    Tile = Tiles + 2 * (tl.num_programs(1) - 1 - tl.program_id(1))
    Span, offset = Spans + 5 * tl.load(Tile), tl.load(Tile + 1).to(tl.int32) * QUERIES
    size, chunk_start = tl.load(Span + 1).to(tl.int32), tl.load(Span + 2).to(tl.int32)
    first = tl.maximum(chunk_start + offset, START)
    end = tl.where(offset < 0, 0, chunk_start + tl.minimum(offset + QUERIES, size))
    if STOP is not None:
        end = tl.minimum(end, STOP)
    return Span, tl.load(Span) + first - chunk_start, first, end

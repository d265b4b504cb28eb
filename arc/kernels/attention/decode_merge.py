"""The last kernel of decode attention, which joins the partial results of each sequence.

It is tested through `dense_attention` and `packed_attention`, against their references.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.decode_plan import EXACT_PARTS, Partials, Reads, Splits, columns_of
from arc.kernels.attention.slots import channels
from arc.kernels.attention.softmax import no_tiles
from arc.kernels.dispatch import dependent_launch, pdl_launch_dependents, pdl_wait
from arc.kernels.kv_quant.codes import rotate

JOINED = 4096  # floats that a program loads at once


@triton.jit
def _join(
    Outs: tl.tensor, LogMasses: tl.tensor, at: tl.tensor, live: tl.tensor, top: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The partials at [columns, parts], as one running softmax whose top is at least `top`."""
    log_masses = tl.load(LogMasses + at, live, float("-inf"))
    outs = tl.load(Outs + at[:, :, None] * DIM + channels(DIM)[None, :, :], live[:, :, None], 0.0)
    top = tl.maximum(top, tl.max(log_masses, 1))
    weights = tl.exp2(log_masses - top[:, None])
    return tl.sum(outs * weights[:, :, None], 1), top, tl.sum(weights, 1)


@triton.jit(do_not_specialize=["exact_parts"])
def _merge(
    Outs: tl.tensor, LogMasses: tl.tensor, Ranges: tl.tensor, Gains: tl.tensor, Out: tl.tensor,
    exact_parts: int, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1)
    _, query, live = columns_of(sequence, head, COLUMNS, QUERIES, KV_HEADS, GROUP)
    column = head * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    first = exact_parts * tl.num_programs(1) + tl.load(Ranges + 2 * sequence)
    count = tl.load(Ranges + 2 * sequence + 1)
    if Gains is not None:
        signs = tl.load(Gains + (2 * head + 1) * DIM + channels(DIM))
    pdl_wait()
    pdl_launch_dependents()

    out, top, mass = no_tiles(COLUMNS, DIM)
    if Gains is not None:
        part = tl.arange(0, EXACT_PARTS)[None, :]
        exact_at = (sequence * exact_parts + part) * KV_HEADS * COLUMNS + column
        exact, exact_top, exact_mass = _join(Outs, LogMasses, exact_at, part < exact_parts, top, DIM)
        top = exact_top
    for start in range(0, count, BLOCK):
        split = start + tl.arange(0, BLOCK)[None, :]
        at = (first + split) * KV_HEADS * COLUMNS + column
        more, new_top, more_mass = _join(Outs, LogMasses, at, split < count, top, DIM)
        keep = tl.exp2(top - new_top)
        out, top, mass = out * keep[:, None] + more, new_top, mass * keep + more_mass
    if Gains is not None:
        keep = tl.exp2(exact_top - top)
        out, mass = rotate(out) * signs + exact * keep[:, None], mass + exact_mass * keep
    out /= tl.maximum(mass, 1e-30)[:, None]
    tl.store(Out + query[:, None] * DIM + channels(DIM), out, live[:, None])


def merge(
    queries: Tensor, partials: Partials, reads: Reads, splits: Splits, gains: Tensor | None = None
) -> Tensor:
    """With `gains`, the splits' results are in the packed values' basis, and exact parts precede them."""
    parts, kv_heads, columns, dim = partials.outs.shape
    sequences, per_sequence = reads.positions.shape
    out = torch.empty_like(queries)
    _merge[kv_heads, sequences](
        *partials, splits.ranges, gains, out, (parts - len(splits.work)) // sequences, per_sequence, kv_heads,
        queries.shape[1] // kv_heads, columns, dim, max(1, JOINED // (columns * triton.next_power_of_2(dim))),
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

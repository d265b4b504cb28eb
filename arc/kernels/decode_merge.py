"""The last kernel of decode attention: joins a sequence's splits, and its exact window if it has one.

It is tested through `dense_attention` and `packed_attention`, against their references.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels import packed_codes, slots
from arc.kernels.decode_plan import Partials, Reads, Splits, columns_of
from arc.kernels.dispatch import LOG2_E, NO_SCORE, await_inputs, dependent_launch, release_next
from arc.kernels.packed_pages import SINKS
from arc.kernels.softmax import attend_tile, decode_step, no_tiles
from arc.types.footprint import PageLayout

WARPS, STAGES, STEP, JOINED = 4, 2, 64, 4096


class PackedLayer(NamedTuple):
    """One layer's TurboQuant storage; see `packed_pages`."""

    pages: Tensor
    rings: Tensor  # slots; row r keeps position p in slot r * ring + p % ring
    gains: Tensor
    table: Tensor
    ring: int
    layout: PageLayout


@triton.jit
def _attend_exact(
    queries: tl.tensor, Rings: tl.tensor, Sinks: tl.tensor, row: tl.tensor, head: tl.tensor,
    positions: tl.tensor, begins: tl.tensor, ends: tl.tensor, scale: float,
    KV_HEADS: tl.constexpr, RING: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    COLUMNS: tl.constexpr = queries.shape[0]
    DIM: tl.constexpr = queries.shape[1]
    out, top, mass = no_tiles(COLUMNS, DIM)
    # The head page is read once the first page is: until then the ring has the sinks.
    sink = tl.arange(0, 16)
    live = (sink < tl.minimum(tl.max(ends), SINKS))[:, None]
    sink_keys, sink_values = slots.load_pair(slots.keys_at(Sinks, sink, 0, 1, DIM), live, queries.dtype, DIM)
    oldest, newest = tl.maximum(begins, ends), tl.max(positions)
    for start in range(tl.min(oldest), newest + 1, STEP):
        position = start + tl.arange(0, STEP)
        Keys = slots.keys_at(Rings, row * RING + position % RING, head, KV_HEADS, DIM)
        keys, values = slots.load_pair(Keys, (position <= newest)[:, None], queries.dtype, DIM)
        visible = (position[None, :] >= oldest[:, None]) & (position[None, :] <= positions[:, None])
        out, top, mass = attend_tile(queries, keys, values, visible, scale, out, top, mass)
    seen = (sink[None, :] >= begins[:, None]) & (sink[None, :] < tl.minimum(ends, SINKS)[:, None])
    return attend_tile(queries, sink_keys, sink_values, seen, scale, out, top, mass)


@triton.jit(do_not_specialize_on_alignment=["Rows", "Positions", "Begins", "Ends"])
def _merge(
    Queries: tl.tensor, Outs: tl.tensor, LogMasses: tl.tensor, Ranges: tl.tensor, Out: tl.tensor,
    Rows: tl.tensor, Positions: tl.tensor, Begins: tl.tensor, Ends: tl.tensor, scale: float,
    Pages: tl.tensor, Rings: tl.tensor, Gains: tl.tensor, Table: tl.tensor, RING: tl.constexpr, LAYOUT: tl.constexpr,
    table_width: tl.int64, QUERIES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    COLUMNS: tl.constexpr, DIM: tl.constexpr, STEP: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1)
    token, query, live = columns_of(sequence, head, COLUMNS, QUERIES, KV_HEADS, GROUP)
    channel = slots.channels(DIM)
    first, count = tl.load(Ranges + 2 * sequence), tl.load(Ranges + 2 * sequence + 1)
    if Rings is not None:  # none of this comes from the splits, so it runs beside them
        row = tl.load(Rows + sequence)
        signs = tl.load(Gains + (2 * head + 1) * DIM + channel)
        HeadPage = Pages + (tl.load(Table + row * table_width).to(tl.int64) * KV_HEADS + head) * LAYOUT.size
        exact, exact_top, exact_mass = _attend_exact(
            tl.load(Queries + query[:, None] * DIM + channel, cache_modifier=".cg"),
            Rings, packed_codes.sinks(HeadPage, Rings.dtype.element_ty), row, head,
            tl.load(Positions + token).to(tl.int32), tl.load(Begins + token).to(tl.int32),
            tl.load(Ends + token).to(tl.int32), scale * LOG2_E, KV_HEADS, RING, STEP,
        )  # fmt: skip
    await_inputs()
    release_next()

    out, top, mass = no_tiles(COLUMNS, DIM)
    for start in range(0, count, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :]
        at = ((first + split) * KV_HEADS + head) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        log_masses = tl.load(LogMasses + at, split < count, float("-inf"))
        outs = tl.load(Outs + at[:, :, None] * DIM + channel[None, :, :], (split < count)[:, :, None], 0.0)
        new_top = tl.maximum(top, tl.max(log_masses, 1))
        keep, weights = tl.exp2(top - new_top), tl.exp2(log_masses - new_top[:, None])
        out = out * keep[:, None] + tl.sum(outs * weights[:, :, None], 1)
        top, mass = new_top, mass * keep + tl.sum(weights, 1)
    if Rings is not None:
        new_top = tl.maximum(top, exact_top)
        keep, exact_keep = tl.exp2(top - new_top), tl.exp2(exact_top - new_top)
        out = packed_codes.rotate(out) / signs * keep[:, None] + exact * exact_keep[:, None]
        mass = mass * keep + exact_mass * exact_keep
    tl.store(Out + query[:, None] * DIM + channel, out / tl.maximum(mass, 1e-30)[:, None], live[:, None])


def merge(
    queries: Tensor,
    partials: Partials,
    reads: Reads,
    splits: Splits,
    scale: float,
    packed: PackedLayer | None = None,
) -> Tensor:
    _, kv_heads, columns, dim = partials.outs.shape
    sequences, per_sequence = reads.positions.shape
    out = torch.empty_like(queries)
    _merge[kv_heads, sequences](
        queries, *partials, splits.ranges, out, *reads, scale,
        *(packed or [None] * len(PackedLayer._fields)), packed.table.stride(0) if packed else 0,
        per_sequence, kv_heads, queries.shape[1] // kv_heads, columns, dim,
        min(STEP, decode_step(queries)), max(1, JOINED // (columns * triton.next_power_of_2(dim))),
        num_warps=WARPS, num_stages=STAGES, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

"""Where a step's entries lie in pages and in rings. In torch each of these plans is many tiny launches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.types.layouts import BLANK, DISCARD

BLOCK = tl.constexpr(256)


class Closing(NamedTuple):
    """The tokens that end a block. Only the device knows where a decoding row is, so each has its places."""

    places: Tensor  # in the step's flat list
    rows: Tensor
    positions: Tensor  # negative in a place that no token fills


def find_closing_reference(rows: Tensor, positions: Tensor, queries: int, stride: int) -> Closing:
    """Finds the tokens that end a block of `stride`, in a flat list of `queries` tokens for each row."""
    starts = torch.arange(0, len(rows), queries, device=rows.device)[:, None]
    offsets = stride - 1 - positions[starts] % stride + torch.arange(0, queries, stride, device=rows.device)
    places = (starts + offsets.clamp_max(queries - 1)).flatten()
    return Closing(places, rows[places], positions[places].masked_fill_(offsets.flatten() >= queries, -1))


@triton.jit(do_not_specialize=["count", "queries"], do_not_specialize_on_alignment=["Rows", "Positions"])
def _find_closing(
    Rows: tl.tensor, Positions: tl.tensor, Places: tl.tensor, OutRows: tl.tensor, OutPositions: tl.tensor,
    count: int, queries: int, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    index, blocks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.cdiv(queries, STRIDE)
    start, mask = index // blocks * queries, index < count
    first = tl.load(Positions + start, mask, 0) % STRIDE  # negative for padding, unlike torch's remainder
    offset = (STRIDE - 1 - first) % STRIDE + index % blocks * STRIDE
    place = start + tl.minimum(offset, queries - 1)
    tl.store(Places + index, place, mask)
    tl.store(OutRows + index, tl.load(Rows + place, mask), mask)
    tl.store(OutPositions + index, tl.load(Positions + place, mask & (offset < queries), -1), mask)


@kernel_for(find_closing_reference)
def find_closing(rows: Tensor, positions: Tensor, queries: int, stride: int) -> Closing:
    count = len(rows) // queries * triton.cdiv(queries, stride)
    closing = Closing._make(rows.new_empty(count) for _ in Closing._fields)
    _find_closing[(triton.cdiv(count, BLOCK.value),)](rows, positions, *closing, count, queries, stride)
    return closing


class Paging(NamedTuple):
    """Pages of `size` tokens, with an entry for every `stride`, of which each keeps the last `slots`."""

    table: Tensor
    size: int
    stride: int
    slots: int


def paged_slots_reference(rows: Tensor, positions: Tensor, paging: Paging, absent: int = DISCARD) -> Tensor:
    """The slots of the entries that cover these positions; `absent` if one is negative, or is not kept."""
    table, size, stride, slots = paging
    pages = table[rows, positions.clamp_min(0) // size].long()
    offsets = positions % size // stride - (size // stride - slots)
    return (pages * slots + offsets).masked_fill_((positions < 0) | (offsets < 0), absent)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["Rows", "Positions", "Table"])
def _paged_slots(
    Rows: tl.tensor, Positions: tl.tensor, Table: tl.tensor, Out: tl.tensor, count: int,
    table_width: tl.int64, SIZE: tl.constexpr, STRIDE: tl.constexpr, SLOTS: tl.constexpr,
    ABSENT: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(Positions + index, index < count, -1)
    offset = position % SIZE // STRIDE - (SIZE // STRIDE - SLOTS)
    kept = (position >= 0) & (offset >= 0)
    page = tl.load(Table + tl.load(Rows + index, kept, 0) * table_width + position // SIZE, kept, 0)
    tl.store(Out + index, tl.where(kept, page.to(tl.int64) * SLOTS + offset, ABSENT), index < count)


@kernel_for(paged_slots_reference)
def paged_slots(rows: Tensor, positions: Tensor, paging: Paging, absent: int = DISCARD) -> Tensor:
    rows, positions = (each.contiguous() for each in torch.broadcast_tensors(rows, positions))
    out, (table, *sizes) = torch.empty_like(positions), paging
    _paged_slots[(triton.cdiv(out.numel(), BLOCK.value),)](
        rows, positions, table, out, out.numel(), table.stride(0), *sizes, absent
    )
    return out


class RingTokens(NamedTuple):
    """A step's flat list of tokens. For each, its row's share of the step runs from `starts` to `ends`."""

    rows: Tensor
    positions: Tensor
    starts: Tensor
    ends: Tensor


class RingPlan(NamedTuple):
    # These three are [closing tokens, span].
    fed: Tensor  # whether this step feeds the position
    step_index: Tensor  # if so, its place in the step
    read_slots: Tensor  # if not, its place in the ring
    write_slots: Tensor  # [tokens]


def ring_slots(rows: Tensor, positions: Tensor, width: int, absent: int) -> Tensor:
    return (rows * width + positions % width).masked_fill_(positions < 0, absent)


def plan_ring_reference(tokens: RingTokens, places: Tensor, lasts: Tensor, span: int, width: int) -> RingPlan:
    """Finds the `span` entries up to each of the `lasts`, the positions of the tokens at `places`."""
    back = torch.arange(1 - span, 1, device=places.device)
    positions = lasts[:, None] + back
    # A long chunk laps the ring, so only its last tokens are written there.
    kept = tokens.positions.masked_fill(tokens.positions < tokens.ends - width, -1)
    return RingPlan(
        (positions >= tokens.starts[places, None]) & (positions >= 0),
        (places[:, None] + back).clamp_min_(0),
        ring_slots(tokens.rows[places, None], positions, width, BLANK),
        ring_slots(tokens.rows, kept, width, DISCARD),
    )


@triton.jit(
    do_not_specialize=["tokens", "closing", "width"], do_not_specialize_on_alignment=["Rows", "Positions"]
)
def _plan_ring(
    Rows: tl.tensor, Positions: tl.tensor, Starts: tl.tensor, Ends: tl.tensor, Places: tl.tensor,
    Lasts: tl.tensor, Fed: tl.tensor, StepIndex: tl.tensor, ReadSlots: tl.tensor, WriteSlots: tl.tensor,
    tokens: int, closing: int, width: int, SPAN: tl.constexpr, BLANK: tl.constexpr, DISCARD: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, back = index < closing * SPAN, index % SPAN + 1 - SPAN
    place = tl.load(Places + index // SPAN, mask, 0)
    position = tl.load(Lasts + index // SPAN, mask, 0) + back
    slot = tl.load(Rows + place, mask, 0) * width + position % width
    tl.store(Fed + index, (position >= tl.load(Starts + place, mask, 0)) & (position >= 0), mask)
    tl.store(StepIndex + index, tl.maximum(place + back, 0), mask)
    tl.store(ReadSlots + index, tl.where(position >= 0, slot, BLANK), mask)

    mask = index < tokens
    position = tl.load(Positions + index, mask, 0)
    slot = tl.load(Rows + index, mask, 0) * width + position % width
    kept = (position >= 0) & (position >= tl.load(Ends + index, mask, 0) - width)
    tl.store(WriteSlots + index, tl.where(kept, slot, DISCARD), mask)


@kernel_for(plan_ring_reference)
def plan_ring(tokens: RingTokens, places: Tensor, lasts: Tensor, span: int, width: int) -> RingPlan:
    count, closing = len(tokens.rows), len(places)
    spans = (places.new_empty(closing, span, dtype=dtype) for dtype in (torch.bool, torch.int64, torch.int64))
    plan = RingPlan._make([*spans, places.new_empty(count)])
    _plan_ring[(triton.cdiv(max(count, closing * span), BLOCK.value),)](
        *tokens, places, lasts, *plan, count, closing, width, span, BLANK, DISCARD
    )
    return plan

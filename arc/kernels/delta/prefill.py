"""The gated delta rule for prompts, in blocks that are cut at absolute positions.

With G the running sum of g in a block, D[i, j] = exp(G[i] - G[j]) and S the state before it, the block's u
solve (I + A) u = beta (v - exp(G) k S), where A is the part of beta D (k k') below the diagonal. One kernel
inverts I + A for all blocks at once, since that needs no S. A second carries S through each chunk's blocks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.compiling import SlowToCompile
from arc.kernels.delta.layer import (
    L2_EPS,
    TAPS,
    DeltaInputs,
    DeltaMemory,
    Sizes,
    activate,
    entries_of,
    gated_outputs,
    head_columns,
    keep_entries,
    read_ring,
    silu,
    softplus,
    write_ring,
)
from arc.kernels.dispatch import is_hopper, kernel_for, log2
from arc.types.layouts import CONV_TAPS, STATE_BLOCK
from arc.types.stream import Recurrence

BLOCK = tl.constexpr(STATE_BLOCK)


class Blocks(NamedTuple):
    """A step's chunks, each of which starts where a block does."""

    spans: Tensor  # [chunks, 5]: (row, place in the step, start, end, number of its first block)
    owners: Tensor  # [blocks]: each one's chunk; a negative one is padding
    saves: Tensor  # [rows, blocks of a sequence]: the snapshot to write after each; a negative one is none


def delta_prefill_reference(
    inputs: DeltaInputs,
    memory: DeltaMemory,
    snapshots: DeltaMemory,
    blocks: Blocks,
    shape: Recurrence,
    out: Tensor,
) -> None:
    """Advances each chunk's memory, and writes its snapshots, and its tokens' outputs to `out`."""
    for row, place, start, end, _ in blocks.spans.tolist():
        ring, state = memory.rings[row], memory.states[row]
        for first in range(start, end, STATE_BLOCK):
            size = min(STATE_BLOCK, end - first)
            tokens = slice(place + first - start, place + first - start + size)
            fed = entries_of(inputs, tokens, shape)
            entries = torch.cat([read_ring(ring, first - CONV_TAPS + 1, first, shape), fed], 1)
            q, k, v, beta, g = activate(entries, inputs, shape)
            total = g.cumsum(1)
            decays = (total - total.mT).tril().exp().tril()
            targets = beta * (v - total.exp() * k @ state)
            u = torch.linalg.solve_triangular(
                beta * decays * (k @ k.mT), targets, upper=False, unitriangular=True
            )
            out[tokens] = gated_outputs(total.exp() * q @ state + decays * (q @ k.mT) @ u, inputs, tokens)
            state.copy_(total[:, -1:].exp() * state + (decays[:, -1:] * k.mT) @ u)
            write_ring(ring, fed, first + size)
            if (snapshot := int(blocks.saves[row, first // STATE_BLOCK])) >= 0:
                snapshots.states[snapshot] = state
                write_ring(snapshots.rings[snapshot], fed, first + size)


@triton.jit
def _convolve(
    Ring: tl.tensor, Tokens: tl.tensor, Conv: tl.tensor, position: tl.tensor, start: tl.tensor,
    live: tl.tensor, DIM: tl.constexpr, SIZES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Convolves and activates some channels of a block's tokens. Those that are not `live` give zeros."""
    WIDTH, CHANNELS, SLOTS, ENTRY = SIZES
    # Broadcast, so that the taps load in the tokens' layout.
    channel = tl.broadcast_to(tl.arange(0, DIM)[None, :], BLOCK, DIM)
    total = tl.zeros([BLOCK, DIM], tl.float32)
    for back in tl.static_range(TAPS):
        source = position - back
        Entries = Ring + (source.to(tl.int32) + SLOTS) % SLOTS * ENTRY
        x = tl.load(tl.where(source < start, Entries, Tokens + source * WIDTH) + channel, live, 0.0)
        total += x.to(tl.float32) * tl.load(Conv + (TAPS - 1 - back) * CHANNELS + channel).to(tl.float32)
    return silu(total)


@triton.jit
def _invert(below: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Inverts I + `below`, by joining the inverses of ever larger squares on the diagonal.

    The shorter product (I - A)(I + A^2)(I + A^4)... cancels huge terms when keys are alike.
    """
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -below, 0.0))
    for level in range(1, log2(BLOCK)):
        corners = tl.where((i ^ j) >> level == 1, below, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _tile(Tiles: tl.tensor, number: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return Tiles + number * (BLOCK * DIM) + (tl.arange(0, BLOCK)[:, None] * DIM + tl.arange(0, DIM)[None, :])


@SlowToCompile
@triton.jit(do_not_specialize_on_alignment=["Spans", "Owners"])
def _solve_blocks(
    QKVZ: tl.tensor, BA: tl.tensor, Conv: tl.tensor, ALog: tl.tensor, DtBias: tl.tensor, Rings: tl.tensor,
    Spans: tl.tensor, Owners: tl.tensor, Q: tl.tensor, Keys: tl.tensor, W: tl.tensor, U: tl.tensor,
    Scores: tl.tensor, Decays: tl.tensor, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, SLOTS: tl.constexpr, ENTRY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the terms of u = U - W S, o = Q S + Scores u, and S = Decays S + Keys' u."""
    block, head = (tl.program_id(0) // HV).to(tl.int64), tl.program_id(0) % HV
    WIDTH: tl.constexpr = 2 * (HK * K + HV * V)
    SIZES: tl.constexpr = (WIDTH, WIDTH - HV * V, SLOTS, ENTRY)
    chunk = tl.load(Owners + block)
    if chunk < 0:
        return
    Span = Spans + 5 * chunk
    row, place, start, end = tl.load(Span), tl.load(Span + 1), tl.load(Span + 2), tl.load(Span + 3)
    index = tl.arange(0, BLOCK)
    position = start + (block - tl.load(Span + 4)) * BLOCK + index
    live = position < end
    Gates = BA + (place - start + position) * (2 * HV) + head
    beta = tl.where(live, tl.sigmoid(tl.load(Gates, live, 0.0).to(tl.float32)), 0.0)
    a = tl.load(Gates + HV, live, 0.0).to(tl.float32) + tl.load(DtBias + head).to(tl.float32)
    g = tl.where(live, -tl.exp(tl.load(ALog + head).to(tl.float32)) * softplus(a), 0.0)
    causal = index[:, None] >= index[None, :]
    total, last = tl.cumsum(g, 0), tl.sum(g)
    decays = tl.where(causal, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)

    Ring, Tokens = Rings + (row * HV + head) * (SLOTS * ENTRY), QKVZ + (place - start) * WIDTH
    q_column, k_column, v_column, _ = head_columns(head, HK, HV, K, V)
    tokens, number = (position[:, None], start, live[:, None]), block * HV + head
    dtype: tl.constexpr = Q.dtype.element_ty
    k = _convolve(Ring + K, Tokens + k_column, Conv + k_column, *tokens, K, SIZES)
    k *= tl.rsqrt(tl.sum(k * k, 1) + L2_EPS)[:, None]
    tl.store(_tile(Keys, number, K), k * tl.exp(tl.minimum(last - total, 0.0))[:, None])
    k = k.to(dtype)
    q = _convolve(Ring, Tokens + q_column, Conv + q_column, *tokens, K, SIZES)
    q *= tl.rsqrt((tl.sum(q * q, 1) + L2_EPS) * K)[:, None]
    tl.store(_tile(Q, number, K), q * tl.exp(total)[:, None])
    tl.store(_tile(Scores, number, BLOCK), tl.dot(q.to(dtype), tl.trans(k), input_precision="ieee") * decays)
    tl.store(Decays + number, tl.exp(last))

    overlaps = tl.dot(k, tl.trans(k), input_precision="ieee") * decays * beta[:, None]
    inverse = _invert(tl.where(index[:, None] > index[None, :], overlaps, 0.0), PRECISION) * beta[None, :]
    w = tl.dot((inverse * tl.exp(total)[None, :]).to(dtype), k, input_precision="ieee")
    tl.store(_tile(W, number, K), w)
    v = _convolve(Ring + 2 * K, Tokens + v_column, Conv + v_column, *tokens, V, SIZES)
    tl.store(_tile(U, number, V), tl.dot(inverse.to(dtype), v.to(dtype), input_precision="ieee"))


@SlowToCompile
@triton.jit(do_not_specialize=["saves_stride"], do_not_specialize_on_alignment=["Spans"])
def _carry_state(
    QKVZ: tl.tensor, BA: tl.tensor, Norm: tl.tensor, eps: float, States: tl.tensor, Rings: tl.tensor,
    SavedStates: tl.tensor, SavedRings: tl.tensor, Spans: tl.tensor, Saves: tl.tensor, saves_stride: int,
    Q: tl.tensor, Keys: tl.tensor, W: tl.tensor, U: tl.tensor, Scores: tl.tensor, Decays: tl.tensor,
    Out: tl.tensor, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    SLOTS: tl.constexpr, ENTRY: tl.constexpr,
) -> None:  # fmt: skip
    head, Span = tl.program_id(0), Spans + 5 * tl.program_id(1)
    WIDTH: tl.constexpr = 2 * (HK * K + HV * V)
    row, place, start, end = tl.load(Span), tl.load(Span + 1), tl.load(Span + 2), tl.load(Span + 3)
    if end <= start:
        return
    value, first_block = tl.arange(0, V)[None, :], tl.load(Span + 4)
    dtype: tl.constexpr = Q.dtype.element_ty
    cells, own = tl.arange(0, K)[:, None] * V + value, row * HV + head
    origin = place - start  # where position 0 would lie
    QKVZ, BA, Out = QKVZ + origin * WIDTH, BA + origin * (2 * HV), Out + (origin * HV + head) * V
    Z, Saves = QKVZ + head_columns(head, HK, HV, K, V)[3], Saves + row * saves_stride + start // BLOCK
    state, norm = tl.load(States + own * (K * V) + cells), tl.load(Norm + value).to(tl.float32)
    for block in range(tl.cdiv(end - start, BLOCK).to(tl.int32)):
        number, first = (first_block + block) * HV + head, start + block * BLOCK
        position, before = first + tl.arange(0, BLOCK)[:, None], state.to(dtype)
        decay, snapshot = tl.load(Decays + number), tl.load(Saves + block)
        z = tl.load(Z + position * WIDTH + value, position < end, 0.0).to(tl.float32)
        recalled = tl.dot(tl.load(_tile(W, number, K)), before, input_precision="ieee")
        u = (tl.load(_tile(U, number, V)).to(tl.float32) - recalled).to(dtype)
        o = tl.dot(tl.load(_tile(Q, number, K)), before, input_precision="ieee")
        o = tl.dot(tl.load(_tile(Scores, number, BLOCK)), u, o, input_precision="ieee")
        state = tl.dot(tl.trans(tl.load(_tile(Keys, number, K))), u, state * decay, input_precision="ieee")
        o *= tl.rsqrt(tl.sum(o * o, 1) / V + eps)[:, None]
        tl.store(Out + position * (HV * V) + value, o * norm * silu(z), position < end)
        if snapshot >= 0:
            saved = snapshot.to(tl.int64) * HV + head
            tl.store(SavedStates + saved * (K * V) + cells, state)
            SavedRing = SavedRings + saved * (SLOTS * ENTRY)
            keep_entries(SavedRing, QKVZ, BA, head, first, first + BLOCK, HK, HV, K, V, SLOTS, ENTRY)
    tl.store(States + own * (K * V) + cells, state)
    keep_entries(Rings + own * (SLOTS * ENTRY), QKVZ, BA, head, start, end, HK, HV, K, V, SLOTS, ENTRY)


@kernel_for(delta_prefill_reference)
def delta_prefill(
    inputs: DeltaInputs,
    memory: DeltaMemory,
    snapshots: DeltaMemory,
    blocks: Blocks,
    shape: Recurrence,
    out: Tensor,
) -> None:
    qkvz, sizes, tiles = inputs.qkvz, Sizes.of(shape, memory), len(blocks.owners) * shape.value_heads
    widths = (shape.key_dim, shape.key_dim, shape.key_dim, shape.value_dim, STATE_BLOCK)
    terms = [*(qkvz.new_empty(tiles, STATE_BLOCK, width) for width in widths), memory.states.new_empty(tiles)]
    in_float32 = qkvz.dtype == torch.float32
    _solve_blocks[(tiles,)](
        qkvz, inputs.ba, inputs.conv, inputs.a_log, inputs.dt_bias, memory.rings, blocks.spans, blocks.owners,
        *terms, *sizes, "ieee" if in_float32 else "tf32", num_warps=4, num_stages=1,
    )  # fmt: skip
    num_stages = 2 if is_hopper() and not in_float32 else 1  # two take 106 KB of shared memory
    _carry_state[shape.value_heads, len(blocks.spans)](
        qkvz, inputs.ba, inputs.norm, inputs.eps, *memory, *snapshots, blocks.spans, blocks.saves,
        blocks.saves.stride(0), *terms, out, *sizes, num_warps=8, num_stages=num_stages,
    )  # fmt: skip

"""The gated delta rule for generated tokens, one at a time.

The state in memory has only verified tokens in it. Drafts go on from there in registers, and leave only their
inputs, in the ring. The next step feeds the accepted ones again, through the same loop. So a token's bits are
the same whether it was a draft, was fed alone, or is replayed after a preemption.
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
from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait
from arc.types.layouts import CONV_TAPS
from arc.types.stream import Recurrence


class Runs(NamedTuple):
    """Each sequence's generated tokens in a step. All the fields are [runs]."""

    rows: Tensor
    places: Tensor  # of its first token, in the step's flat list
    folded: Tensor  # the positions before this are in the state; those from here to `starts` are in the ring
    starts: Tensor  # a negative one is padding
    verified: Tensor  # the positions before this go into the state; those from here to `ends` are drafts
    ends: Tensor


def delta_decode_reference(
    inputs: DeltaInputs, memory: DeltaMemory, runs: Runs, shape: Recurrence, out: Tensor
) -> None:
    """Advances each run's memory, and writes its tokens' outputs to `out` [tokens, value heads * dim]."""
    for row, place, folded, start, verified, end in torch.stack(runs, 1)[runs.starts >= 0].tolist():
        tokens, ring, state = slice(place, place + end - start), memory.rings[row], memory.states[row]
        fed = entries_of(inputs, tokens, shape)
        entries = torch.cat([read_ring(ring, folded - CONV_TAPS + 1, start, shape), fed], 1)
        by_token, outputs = (x.split(1, 1) for x in activate(entries, inputs, shape)), []
        for position, (q, k, v, beta, g) in enumerate(zip(*by_token, strict=True), folded):
            state = state * g.exp()
            state = state + k.mT * (beta * (v - k @ state))
            if position + 1 == verified:
                memory.states[row] = state
            outputs.append(q @ state)
        out[tokens] = gated_outputs(torch.cat(outputs[start - folded :], 1), inputs, tokens)
        write_ring(ring, fed, end)


@SlowToCompile
@triton.jit(do_not_specialize_on_alignment=["Rows", "Places", "Folded", "Starts", "Verified", "Ends"])
def _delta_decode(
    QKVZ: tl.tensor, BA: tl.tensor, Conv: tl.tensor, ALog: tl.tensor, DtBias: tl.tensor, Norm: tl.tensor,
    eps: float, States: tl.tensor, Rings: tl.tensor, Rows: tl.tensor, Places: tl.tensor, Folded: tl.tensor,
    Starts: tl.tensor, Verified: tl.tensor, Ends: tl.tensor, Out: tl.tensor, HK: tl.constexpr,
    HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SLOTS: tl.constexpr, ENTRY: tl.constexpr,
) -> None:  # fmt: skip
    head, run = tl.program_id(0), tl.program_id(1)
    WIDTH: tl.constexpr = 2 * (HK * K + HV * V)
    start, end, origin = tl.load(Starts + run), tl.load(Ends + run), tl.load(Places + run)
    folded, verified = tl.load(Folded + run).to(tl.int32), tl.load(Verified + run).to(tl.int32)
    own = tl.load(Rows + run) * HV + head
    if start < 0:
        pdl_wait()
        return
    tap, key, value = tl.arange(0, TAPS)[:, None], tl.arange(0, K), tl.arange(0, V)
    State, Ring = States + own * (K * V), Rings + own * (SLOTS * ENTRY)
    cells = key[:, None] * V + value[None, :]
    state = tl.load(State + cells)
    q_column, k_column, v_column, z_column = head_columns(head, HK, HV, K, V)
    Taps = Conv + tap * (WIDTH - HV * V)
    q_taps, k_taps = tl.load(Taps + q_column + key[None, :]), tl.load(Taps + k_column + key[None, :])
    v_taps, norm = tl.load(Taps + v_column + value[None, :]), tl.load(Norm + value)
    rate, bias = tl.exp(tl.load(ALog + head).to(tl.float32)), tl.load(DtBias + head).to(tl.float32)
    origin -= start  # where position 0 would lie
    QKVZ, BA, Out = QKVZ + origin * WIDTH, BA + origin * (2 * HV), Out + (origin * HV + head) * V
    pdl_wait()
    pdl_launch_dependents()
    for position in range(folded, end.to(tl.int32)):
        window = position - (TAPS - 1) + tap
        Entries, Tokens = Ring + (window + SLOTS) % SLOTS * ENTRY, QKVZ + window.to(tl.int64) * WIDTH
        q = tl.load(tl.where(window < start, Entries, Tokens + q_column) + key[None, :]).to(tl.float32)
        k = tl.load(tl.where(window < start, Entries + K, Tokens + k_column) + key[None, :]).to(tl.float32)
        v = tl.load(tl.where(window < start, Entries + 2 * K, Tokens + v_column) + value[None, :])
        is_fed, token = position >= start, tl.cast(position, tl.int64)
        Kept, Fed = Ring + position % SLOTS * ENTRY + 2 * K + V, BA + token * (2 * HV) + head
        b = tl.load(tl.where(is_fed, Fed, Kept)).to(tl.float32)
        a = tl.load(tl.where(is_fed, Fed + HV, Kept + 1)).to(tl.float32)
        z = tl.load(QKVZ + token * WIDTH + z_column + value, is_fed, 0.0).to(tl.float32)
        k, v = silu(tl.sum(k * k_taps, 0)), silu(tl.sum(v.to(tl.float32) * v_taps, 0))
        k *= tl.rsqrt(tl.sum(k * k) + L2_EPS)
        state *= tl.exp(-rate * softplus(a + bias))
        u = tl.sigmoid(b) * (v - tl.sum(state * k[:, None], 0))
        state = tl.fma(k[:, None], u[None, :], state)
        if position + 1 == verified:
            tl.store(State + cells, state)
        if is_fed:
            query = silu(tl.sum(q * q_taps, 0))
            o = tl.sum(state * query[:, None], 0) * tl.rsqrt((tl.sum(query * query) + L2_EPS) * K)
            o *= tl.rsqrt(tl.sum(o * o) / V + eps) * norm.to(tl.float32)
            tl.store(Out + token * (HV * V) + value, o * silu(z))
    tl.debug_barrier()  # the new entries may replace some that other warps have just read
    keep_entries(Ring, QKVZ, BA, head, start, end, HK, HV, K, V, SLOTS, ENTRY)


@kernel_for(delta_decode_reference)
def delta_decode(
    inputs: DeltaInputs, memory: DeltaMemory, runs: Runs, shape: Recurrence, out: Tensor
) -> None:
    # With a warp for each tap, the windows share the state's layout. Otherwise it is held twice, in both.
    _delta_decode[shape.value_heads, len(runs.rows)](
        *inputs, *memory, *runs, out, *Sizes.of(shape, memory), num_warps=CONV_TAPS, num_stages=1,
        launch_pdl=dependent_launch(),
    )  # fmt: skip

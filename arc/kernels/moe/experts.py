"""Mixtures of experts. A pair is one token with one of its experts; pairs are numbered token by token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.branches import Branch
from arc.kernels.dispatch import (
    dependent_launch,
    kernel_for,
    pdl_launch_dependents,
    pdl_relay,
    pdl_wait,
    sortable_keys,
)
from arc.kernels.formats.fp8_inputs import Fp8Inputs, gated_inputs, unrounded
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm.activation import silu_gate_reference
from arc.kernels.gemm.gelu import gelu_gate, gelu_gate_reference
from arc.kernels.gemm.gemm import gemm
from arc.kernels.gemm.quant_linear import quant_linear_reference
from arc.kernels.gemm.routes import Routes, sort_routes
from arc.kernels.gemm.tiling import expert_tiling

Term = Tensor | Branch[Tensor] | None


class Mixture(NamedTuple):
    """Gated experts. Each matrix stacks every expert's rows."""

    gate_up: Matrix
    down: Matrix
    limit: float | None  # see `silu_gate`
    used: Tensor  # int8 [experts]: a run marks those that it reads
    ranks: int = 1  # so many times as many experts share the tokens
    gelu: bool = False  # in place of SiLU


def choose_experts_reference(logits: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor]:
    """Each token's `count` likeliest experts and their probabilities, which sum to 1 if normalised."""
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()
    weights = logits.float().softmax(-1).gather(1, chosen)
    return chosen, weights / weights.sum(-1, keepdim=True) if normalise else weights


@triton.jit
def top_k_ranks(scores: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> tl.tensor:
    """Each expert's place among the `TOP_K` best, or `TOP_K`. Of equal scores the first is the better."""
    expert = tl.arange(0, scores.shape[0])
    TAKEN: tl.constexpr = -(2**31)
    # Unlike floats, integers always have a maximum, so even NaNs choose experts.
    keys = tl.where(expert < EXPERTS, tl.maximum(sortable_keys(scores), TAKEN + 1), TAKEN)
    places = tl.full(expert.shape, TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, EXPERTS))
        keys, places = tl.where(best, TAKEN, keys), tl.where(best, place, places)
    return places


@triton.jit
def _choose_experts(
    Logits: tl.tensor, Chosen: tl.tensor, Weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    pdl_wait()
    pdl_launch_dependents()
    logits = tl.load(Logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32)
    places = top_k_ranks(logits, EXPERTS, TOP_K)
    weights = tl.exp(logits - tl.max(logits))
    weights /= tl.sum(tl.where(places < TOP_K, weights, 0.0) if NORMALISE else weights)
    tl.store(Chosen + token * TOP_K + places, expert, places < TOP_K)
    tl.store(Weights + token * TOP_K + places, weights, places < TOP_K)


@kernel_for(choose_experts_reference)
def choose_experts(logits: Tensor, count: int, normalise: bool) -> tuple[Tensor, Tensor]:
    chosen, weights = (logits.new_empty(len(logits), count, dtype=t) for t in (torch.int64, torch.float32))
    _choose_experts[(len(logits),)](
        logits, chosen, weights, logits.shape[1], count, normalise, num_warps=1, launch_pdl=dependent_launch()
    )
    return chosen, weights


def gate_reference(y: Tensor, limit: float | None, gelu: bool) -> Tensor:
    """An expert's activations, from its gate and up projections side by side."""
    gate, up = y.chunk(2, 1)
    return gelu_gate_reference(gate, up) if gelu else silu_gate_reference(y, limit)


def _joined(term: Term) -> Tensor | None:
    return term.join() if isinstance(term, Branch) else term


def run_experts_reference(
    x: Tensor | Fp8Inputs, chosen: Tensor, weights: Tensor, mixture: Mixture, plus: Term = None
) -> Tensor:
    """The weighted sum of each token's chosen experts, and `plus`. One past the last expert is none.

    For rotated experts the kernels also round each GEMM's inputs: see `rotate_inputs`.
    """
    gate_up, down, limit, used, _, gelu = mixture
    x = unrounded(x)
    hidden = x.shape[1]
    out = torch.zeros_like(x, dtype=torch.float32)
    if (term := _joined(plus)) is not None:
        out += term
    rows = gate_up.rows // len(used)
    for expert in chosen[chosen < len(used)].unique().tolist():
        tokens, places = torch.where(chosen == expert)
        y = quant_linear_reference(x[tokens], gate_up.part(expert * rows, rows))
        y = quant_linear_reference(gate_reference(y, limit, gelu), down.part(expert * hidden, hidden))
        out.index_add_(0, tokens, y * weights[tokens, places, None].float())
        used[expert] = 1
    return out.to(x.dtype)


@triton.jit(do_not_specialize_on_alignment=["Chosen", "Weights", "Used"])
def _weighted_sum(
    Pairs: tl.tensor, Chosen: tl.tensor, Weights: tl.tensor, Plus: tl.tensor, Out: tl.tensor, Used: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_relay(tl.num_programs(0))
    acc = tl.zeros([BLOCK], tl.float32)
    if Plus is not None:
        acc += tl.load(Plus + token * WIDTH + channel, channel < WIDTH).to(tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        output = tl.load(Pairs + pair * WIDTH + channel, channel < WIDTH).to(tl.float32)
        acc += tl.where(tl.load(Chosen + pair) < EXPERTS, output, 0.0) * tl.load(Weights + pair)
    tl.store(Out + token * WIDTH + channel, acc, channel < WIDTH)
    if tl.program_id(1) == 0:
        places = tl.arange(0, triton.next_power_of_2(TOP_K))
        experts = tl.load(Chosen + token * TOP_K + places, places < TOP_K, EXPERTS)
        tl.store(Used + experts, 1, experts < EXPERTS)


@kernel_for(run_experts_reference)
def run_experts(
    x: Tensor | Fp8Inputs, chosen: Tensor, weights: Tensor, mixture: Mixture, plus: Term = None
) -> Tensor:
    tokens, hidden = unrounded(x).shape
    top_k, pairs = chosen.shape[1], chosen.numel()
    gate_up, down, limit, used, ranks, gelu = mixture
    chosen = chosen.contiguous().flatten()
    experts = len(used)
    tiling = expert_tiling(pairs / experts / ranks, down, x.dtype)
    routes = Routes(chosen, None, None, experts)
    # Fewer pairs so seldom share an expert that sorting them costs more than it saves.
    if pairs > experts * ranks // 8:
        routes = sort_routes(chosen, experts, tiling.block_m)
    fused = not (gelu or gate_up.input_group)
    y = gemm(x, gate_up, tiling, fused, limit, routes._replace(fan_out=top_k))
    plus = _joined(plus)  # a kernel that waits for a branch cannot start early, and this next one hardly does
    activations: Tensor | Fp8Inputs = y
    if gelu:
        gate, up = y.chunk(2, 1)
        activations = gelu_gate(gate, up)
    elif not fused:
        activations = gated_inputs(y, down.input_group, limit)
    outputs = gemm(activations, down, tiling, routes=routes)
    out = outputs.new_empty(tokens, hidden)
    block = 256 if tokens <= 32 else 1024  # a few tokens are spread over more multiprocessors
    _weighted_sum[tokens, triton.cdiv(hidden, block)](
        outputs, chosen, weights.contiguous(), plus, out, used, experts, top_k, hidden, block,
        num_warps=block // 256, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

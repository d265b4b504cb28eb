"""Finding the codes of a trellis whose levels are nearest to given weights, by Viterbi's algorithm.

Consecutive states overlap, and what they share is the carry. So a state is, from its lowest bits, the carry
that enters it, some bits of its own, and the carry that leaves it. A cost is the least squared distance of
any path to a carry, less what all paths have in common.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.formats.trellis import (
    STATES,
    STEP_WEIGHTS,
    STEPS,
    state_levels,
    state_levels_reference,
    trellis_book,
)

SHRINK = tl.constexpr(1 / 64)  # of levels and targets, so that float16 holds their squares
SLAB_RUNS = 2**15  # searched at a time: each keeps up to 16 KB of costs
CACHED_COSTS = 2**17  # that the reference works on at a time


def carries_of(bits: int) -> int:
    return STATES >> STEP_WEIGHTS * bits


@functools.cache
def _features(bits: int, device: torch.device) -> Tensor:
    """Each state's features, as float16 [entering carry, the state's other bits, 16].

    Their product with (target, 1, 1, 0, ...) is |levels|² - 2 levels · target. The square is in two parts,
    each of which float16 holds exactly.
    """
    levels = state_levels_reference(torch.arange(STATES, device=device), bits).int()
    squares, shrink = levels.square().sum(1, keepdim=True), SHRINK.value
    parts = [-2 * shrink * levels, shrink**2 * (squares - squares % 64), shrink**2 * (squares % 64)]
    features = torch.cat([*parts, levels.new_zeros(STATES, 10)], 1).half()
    return features.view(-1, carries_of(bits), 16).transpose(0, 1).contiguous()


def advance_reference(costs: Tensor, targets: Tensor, bits: int) -> Tensor:
    """The costs [runs, carries] after one more step, whose float16 `targets` are [runs, 4]."""
    features = _features(bits, costs.device)[..., :6].float().mT.contiguous()
    padded = torch.cat([targets.float(), costs.new_ones(len(costs), 2)], 1)
    size, results = CACHED_COSTS // features.shape[2], []
    for before, x in zip(costs.split(size), padded.split(size), strict=True):
        best = costs.new_full((len(x), features.shape[2]), math.inf)
        for cost, entering in zip(before.T[..., None], features, strict=True):
            torch.minimum(best, torch.addmm(cost, x, entering), out=best)
        results.append(best.view(*before.shape, -1).amin(2))
    return torch.cat(results)


@triton.jit(do_not_specialize=["runs"])
def _advance(
    Costs: tl.tensor, Targets: tl.tensor, Features: tl.tensor, Out: tl.tensor, runs: int,
    CARRIES: tl.constexpr, BLOCK_RUNS: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = 2**16 // CARRIES
    LEAVING: tl.constexpr = 256 * CARRIES // COLUMNS  # the carries that a tile of 256 columns ends in
    run, k = tl.program_id(0) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None], tl.arange(0, 16)
    x = tl.load(Targets + run * 4 + k[None, :], (run < runs) & (k[None, :] < 4), 1.0)
    Tile = Features + (tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]) * 16 + k[:, None]
    best = tl.full([BLOCK_RUNS, 256], float("inf"), tl.float32)
    for carry in range(CARRIES):
        cost = tl.load(Costs + run * CARRIES + carry, run < runs, 0.0)
        best = tl.minimum(best, cost + tl.dot(x, tl.load(Tile + carry * COLUMNS * 16)))
    best = tl.min(tl.reshape(best, (BLOCK_RUNS, LEAVING, 256 // LEAVING)), 2)
    leaving = tl.program_id(1) * LEAVING + tl.arange(0, LEAVING)[None, :]
    tl.store(Out + run * CARRIES + leaving, best, run < runs)


@kernel_for(advance_reference)
def advance(costs: Tensor, targets: Tensor, bits: int) -> Tensor:
    features, out = _features(bits, costs.device), torch.empty_like(costs)
    grid = (triton.cdiv(len(costs), 64), features.shape[1] // 256)
    _advance[grid](costs, targets, features, out, len(costs), carries_of(bits), 64, num_warps=8)
    return out


def retrace_reference(costs: Tensor, targets: Tensor, leaving: Tensor, bits: int) -> Tensor:
    """The best state of a step, given the costs before it and the carry that leaves it."""
    carries = carries_of(bits)
    table = state_levels_reference(torch.arange(STATES, device=costs.device), bits) * SHRINK.value
    table, size, lower = table.view(carries, -1, 4), CACHED_COSTS * carries // STATES, []
    for before, x, last in zip(costs.split(size), targets.split(size), leaving.split(size), strict=True):
        distances = (table[last] - x[:, None]).square_().sum(2)
        lower.append((distances.view(len(x), -1, carries) + before[:, None]).flatten(1).argmin(1))
    return leaving * table.shape[1] + torch.cat(lower)


@triton.jit
def _retrace(
    Costs: tl.tensor, Targets: tl.tensor, Leaving: tl.tensor, Out: tl.tensor,
    BITS: tl.constexpr, CARRIES: tl.constexpr,
) -> None:  # fmt: skip
    run, lower = tl.program_id(0), tl.arange(0, 2**16 // CARRIES)
    upper = tl.load(Leaving + run) * (2**16 // CARRIES)
    levels = state_levels((upper + lower).to(tl.uint32), BITS)
    totals = tl.load(Costs + run * CARRIES + lower % CARRIES)
    for i in tl.static_range(4):
        level = (levels >> 8 * i).to(tl.int8).to(tl.float32)
        gap = level * SHRINK - tl.load(Targets + run * 4 + i).to(tl.float32)
        totals += gap * gap
    tl.store(Out + run, upper + tl.argmin(totals, 0))


@kernel_for(retrace_reference)
def retrace(costs: Tensor, targets: Tensor, leaving: Tensor, bits: int) -> Tensor:
    out, carries = torch.empty_like(leaving), carries_of(bits)
    _retrace[(len(costs),)](costs, targets, leaving, out, bits, carries, num_warps=1 if bits == 2 else 4)
    return out


def nearest_codes(runs: Tensor, bits: int) -> Tensor:
    """The uint8 codes whose levels are nearest to `runs` [n, 64], which have about unit variance."""
    targets = (runs * (SHRINK.value / trellis_book(bits).unit)).half().view(-1, STEPS, STEP_WEIGHTS)
    slabs = (slab.transpose(0, 1).contiguous() for slab in targets.split(SLAB_RUNS))
    states = torch.cat([_best_ring(slab, bits) for slab in slabs])
    places = bits * torch.arange(STEP_WEIGHTS, device=runs.device)
    return (states[..., None] >> places & 2**bits - 1).flatten(1).to(torch.uint8)


def _best_ring(targets: Tensor, bits: int) -> Tensor:
    """The states [runs, steps] of a path that ends in the carry with which it starts.

    Trying every carry would cost too much. It takes that of the best open path which has the join midway.
    """
    carries, half = carries_of(bits), STEPS // 2
    free = targets.new_zeros(targets.shape[1], carries, dtype=torch.float32)
    turned = targets.roll(half, 0)
    costs = _costs(free, turned, bits)
    join = _path(costs[half:-1], turned[half:], costs[-1].argmin(1), bits)[:, 0] % carries
    start = torch.full_like(free, math.inf).scatter_(1, join[:, None], 0)
    return _path(_costs(start, targets[:-1], bits), targets, join, bits)


def _costs(start: Tensor, targets: Tensor, bits: int) -> list[Tensor]:
    """The costs before each step, and after the last."""
    costs = [start]
    for step in targets:
        costs.append(advance(costs[-1], step, bits))
    return costs


def _path(costs: list[Tensor], targets: Tensor, leaving: Tensor, bits: int) -> Tensor:
    """The states [runs, steps] of the best path to the carry `leaving`, given the costs before each step."""
    states: list[Tensor] = []
    for step in reversed(range(len(targets))):
        states.insert(0, retrace(costs[step], targets[step], leaving, bits))
        leaving = states[0] % carries_of(bits)
    return torch.stack(states, 1)

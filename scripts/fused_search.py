"""The trellis's search as fused loops, which a CPU runs about four times as fast as the torch references.

Arc itself does without it, since `torch.compile` needs a C++ compiler.
"""

from functools import cache

import torch
from torch import Tensor

from arc.kernels.formats import viterbi
from arc.kernels.formats.trellis import STATES, STEP_WEIGHTS, state_levels_reference

LANES = 16  # runs that lie side by side in a vector register
CHAINS = 2  # independent minima in one loop, so that neither waits for its own last result
CHECKED_RUNS = 8192
# A product of two float16 values is exact in float32, so fusing it with its sum changes no bit.
fused = torch.compile(dynamic=False, options={"cpp.enable_floating_point_contract_flag": "fast"})


@cache
def features_of(bits: int) -> Tensor:
    """-2 times each state's levels, and their sum of squares: [leaving carry, 5, the state's other bits]."""
    levels = state_levels_reference(torch.arange(STATES), bits) * viterbi.SHRINK.value
    features = torch.cat([-2 * levels, levels.square().sum(1, keepdim=True)], 1)
    return features.view(viterbi.carries_of(bits), -1, STEP_WEIGHTS + 1).mT.contiguous()


def path_costs(costs: Tensor, targets: Tensor, features: Tensor) -> Tensor:
    """The costs of paths through states. `targets` and `features` lead with the axis of a step's weights."""
    totals = costs + features[STEP_WEIGHTS]
    for weight in range(STEP_WEIGHTS):
        totals = totals + features[weight] * targets[weight]
    return totals


@fused
def least_costs(costs: Tensor, targets: Tensor, features: Tensor) -> list[Tensor]:
    features = features.transpose(0, 1)[..., None]
    chains = zip(costs.chunk(CHAINS), targets.chunk(CHAINS), strict=True)
    return [path_costs(c[:, None], x.transpose(0, 1)[:, :, None, None], features).amin(2) for c, x in chains]


@fused
def best_states(costs: Tensor, targets: Tensor, leaving: Tensor, features: Tensor) -> Tensor:
    totals = path_costs(costs, targets.T[..., None].float(), features[leaving].transpose(0, 1))
    return leaving * totals.shape[1] + totals.argmin(1)


def by_state(costs: Tensor) -> Tensor:
    """The cost of the carry that enters each of the states that share a leaving carry."""
    return costs[:, None].expand(-1, STATES // costs.shape[1] ** 2, -1).flatten(1)


def advance(costs: Tensor, targets: Tensor, bits: int) -> Tensor:
    in_lanes = (each.unflatten(0, (-1, LANES)).mT.contiguous() for each in (by_state(costs), targets.float()))
    return torch.cat(least_costs(*in_lanes, features_of(bits))).mT.flatten(0, 1)


def retrace(costs: Tensor, targets: Tensor, leaving: Tensor, bits: int) -> Tensor:
    return best_states(by_state(costs), targets, leaving.contiguous(), features_of(bits))


def install(bits: int) -> bool:
    """Replaces the references, and says whether both find the same codes for a Gaussian sample."""
    runs = torch.randn(CHECKED_RUNS, 64, generator=torch.Generator().manual_seed(0))
    expected = viterbi.nearest_codes(runs, bits)
    viterbi.advance.reference, viterbi.retrace.reference = advance, retrace
    return torch.equal(viterbi.nearest_codes(runs, bits), expected)

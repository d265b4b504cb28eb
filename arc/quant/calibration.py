"""Rounding a layer's experts for the inputs that calibration saw."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from arc.quant.feedback import round_with_feedback
from arc.quant.rotated import Rotated

# Beside its own tokens, each expert is fitted to a sample of the layer's, which counts as so many of its own.
SAMPLE_TOKENS, PRIOR_TOKENS = 4096, 256


class Traffic(NamedTuple):
    """What a layer's experts were given."""

    x: Tensor  # [tokens, hidden]
    chosen: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]

    def of_expert(self, expert: int) -> tuple[Tensor, Tensor]:
        """The inputs that an expert is fitted to, and the weight [inputs, 1] of its output for each."""
        tokens, places = torch.where(self.chosen == expert)
        sample, weights = self.x[:: -(-len(self.x) // SAMPLE_TOKENS)], self.weights.float()
        prior = (weights.square().mean() * PRIOR_TOKENS / len(sample)).sqrt().expand(len(sample))
        inputs = torch.cat([self.x[tokens], sample]).float()
        return inputs, torch.cat([weights[tokens, places], prior])[:, None]


class Rounded(NamedTuple):
    """One projection of several experts."""

    codes: Tensor  # [experts, rows, groups, 128]
    scales: Tensor  # [experts, rows, groups]
    matrices: Tensor  # that those stand for
    output_squares: Tensor  # the sums of squares of the outputs' errors, and of the outputs


def round_experts(
    method: Rotated,
    gate_up: Tensor,
    down: Tensor,
    numbers: Sequence[int],
    traffic: Traffic,
    gate: Callable[[Tensor], Tensor],
) -> tuple[Rounded, Rounded]:
    """Rounds both matrices [experts, rows, inputs] of the experts with these `numbers`.

    `down` is fitted to the activations of the rounded `gate_up`, which are the ones that it will get.
    """
    first = _round(method, gate_up, [_moments(*traffic.of_expert(number)) for number in numbers])
    moments = [
        _moments(gate(inputs @ matrix.T), weights)
        for (inputs, weights), matrix in zip(map(traffic.of_expert, numbers), first.matrices, strict=True)
    ]
    return first, _round(method, down, moments)


def _moments(inputs: Tensor, weights: Tensor) -> Tensor:
    weighted = inputs * weights
    return weighted.T @ weighted


def _round(method: Rotated, matrices: Tensor, moments: list[Tensor]) -> Rounded:
    stacked = torch.stack(moments)
    codes, scales, rounded = round_with_feedback(method, matrices, stacked)
    squares = [(each @ stacked * each).sum() for each in (rounded - matrices, matrices)]
    return Rounded(codes, scales, rounded, torch.stack(squares))

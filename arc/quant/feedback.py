"""Rounding with error feedback, as in GPTQ and LDLQ.

Each column's error is passed on to the columns that are not rounded yet, so that it cancels as far as their
inputs are correlated. What is minimised is the error of the outputs, given the inputs' second moments.
"""

import torch
from torch import Tensor

from arc.kernels.formats.weight_layout import rotate, unrotate
from arc.quant.rotated import Rotated
from arc.types.layouts import BLOCK

# The share of the inputs' mean square that is added to each one's. Far more than is usual at 4 bits, since
# errors this large inflate the weights that absorb them.
DAMPING = 0.3


def round_with_feedback(method: Rotated, weights: Tensor, moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds matrices [n, rows, inputs], whose inputs have the second `moments` [n, inputs, inputs].

    Returns codes [n, rows, groups, 128], scales [n, rows, groups], and the matrices that they stand for.
    """
    joint = method.joint_columns(weights.device)
    order = (
        torch.arange(0, weights.shape[2], BLOCK, device=weights.device)[:, None] + joint.flatten()
    ).flatten()
    moments = rotate(rotate(moments).flatten(2).mT).flatten(2)
    factor = _inverse_factor(moments[:, order][:, :, order])
    remaining, groups = rotate(weights).flatten(2)[..., order], []
    while remaining.shape[2]:
        group, own = remaining[..., :BLOCK], factor[:, :BLOCK, :BLOCK]
        codes, levels = _round_group(method, group, own, joint.shape[1])
        # Scaled by the factor, errors are independent and equally costly.
        wanted, found = _divide(group, own), _divide(levels, own)
        scales = wanted.square().sum(2, keepdim=True) / (wanted * found).sum(2, keepdim=True).clamp_min(1e-30)
        scales = scales.bfloat16().float()
        remaining = remaining[..., BLOCK:] - (wanted - scales * found) @ factor[:, :BLOCK, BLOCK:]
        factor = factor[:, BLOCK:, BLOCK:]
        groups.append((codes, scales[..., 0], scales * levels))
    codes, scales, rounded = (torch.stack(each, 2) for each in zip(*groups, strict=True))
    back = joint.flatten().argsort()
    return codes[..., back], scales, unrotate(rounded[..., back])


def _inverse_factor(moments: Tensor) -> Tensor:
    """The upper triangular U for which U.T @ U is the inverse of the damped moments."""
    identity = torch.eye(moments.shape[2], device=moments.device)
    mean = moments.diagonal(0, 1, 2).mean(1).clamp_min(1e-30)[:, None, None]
    # Factorising in reverse order gives the inverse of U, so the moments need no inverting.
    inverse = torch.linalg.cholesky((moments / mean + DAMPING * identity).flip(1, 2)).flip(1, 2)
    return _divide(identity.expand_as(moments), inverse)


def _round_group(method: Rotated, group: Tensor, factor: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The codes and levels of one group [n, rows, 128], rounded `width` columns at a time."""
    remaining = group * group.square().mean(2, keepdim=True).clamp_min(1e-30).rsqrt()
    parts = []
    while remaining.shape[2]:
        values = remaining[..., :width]
        codes, levels = (each.view(values.shape) for each in method.round_joint(values.flatten(0, 1)))
        errors = _divide(values - levels, factor[:, :width, :width])
        remaining = remaining[..., width:] - errors @ factor[:, :width, width:]
        factor = factor[:, width:, width:]
        parts.append((codes, levels))
    codes, levels = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    return codes, levels


def _divide(x: Tensor, upper: Tensor) -> Tensor:
    """`x` times the inverse of an upper triangular matrix."""
    quotient: Tensor = torch.linalg.solve_triangular(upper, x, upper=True, left=False)
    return quotient

"""Rotating inputs into a rotated matrix's basis, as int8 for the integer tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import padded
from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait
from arc.kernels.formats.weight_codes import GROUP
from arc.kernels.formats.weight_layout import rotation
from arc.types.layouts import BLOCK

PROGRAMS = 660  # at most, as many as run at once: each loads the rotation, which is larger than a token


def rotate_inputs_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates each group of inputs, and quantises each token to int8. Returns those, and their scales."""
    rotated = (x.float().unflatten(1, (-1, BLOCK)) @ rotation(x.device, torch.float32)).flatten(1)
    scales = rotated.abs().amax(1).clamp_min(1e-20) / 127
    return (rotated / scales[:, None] + 0.5).floor().to(torch.int8), scales * BLOCK**-0.5


@triton.jit(do_not_specialize=["tokens"])
def _rotate_inputs(
    X: tl.tensor, Rotation: tl.tensor, Out: tl.tensor, Scales: tl.tensor, tokens: int, GROUPS: tl.constexpr
) -> None:
    group, k = tl.arange(0, padded(GROUPS))[:, None], tl.arange(0, GROUP)
    signs = tl.load(Rotation + k[:, None] * GROUP + k[None, :])
    pdl_wait()
    pdl_launch_dependents()
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        offsets = (tl.cast(token, tl.int64) * GROUPS + group) * GROUP + k[None, :]
        rotated = tl.dot(tl.load(X + offsets, group < GROUPS, 0.0), signs, input_precision="ieee")
        scale = tl.maximum(tl.max(tl.max(tl.abs(rotated), 1), 0), 1e-20) / 127
        tl.store(Out + offsets, tl.floor(rotated / scale + 0.5).to(tl.int8), group < GROUPS)
        tl.store(Scales + token, scale * GROUP**-0.5)


@kernel_for(rotate_inputs_reference)
def rotate_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    out, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    signs, groups = rotation(x.device, x.dtype), x.shape[1] // BLOCK
    _rotate_inputs[(min(len(x), PROGRAMS),)](
        x, signs, out, scales, len(x), groups, num_stages=3, launch_pdl=dependent_launch()
    )
    return out, scales

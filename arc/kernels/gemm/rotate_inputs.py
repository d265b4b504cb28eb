"""What a rotated matrix multiplies: inputs in its basis, as int8 for the integer tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import padded
from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait
from arc.kernels.gemm.weight_codes import GROUP
from arc.kernels.gemm.weight_layout import rotation
from arc.types.layouts import BLOCK


def rotate_inputs_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's rotated groups, in whole steps of 1/127 of its largest entry; and the steps."""
    turned = (x.float().unflatten(1, (-1, BLOCK)) @ rotation(x.device, torch.float32)).flatten(1)
    steps = turned.abs().amax(1).clamp_min(1e-20) / 127
    return (turned / steps[:, None] + 0.5).floor().to(torch.int8), steps * BLOCK**-0.5


@triton.jit
def _rotate_inputs(
    X: tl.tensor, Rotation: tl.tensor, Out: tl.tensor, Steps: tl.tensor, GROUPS: tl.constexpr
) -> None:
    group, k = tl.arange(0, padded(GROUPS))[:, None], tl.arange(0, GROUP)
    at = (tl.program_id(0).to(tl.int64) * GROUPS + group) * GROUP + k[None, :]
    signs = tl.load(Rotation + k[:, None] * GROUP + k[None, :])
    pdl_wait()
    pdl_launch_dependents()
    turned = tl.dot(tl.load(X + at, group < GROUPS, 0.0), signs, input_precision="ieee")
    step = tl.maximum(tl.max(tl.max(tl.abs(turned), 1), 0), 1e-20) / 127
    tl.store(Out + at, tl.floor(turned / step + 0.5).to(tl.int8), group < GROUPS)
    tl.store(Steps + tl.program_id(0), step * GROUP**-0.5)


@kernel_for(rotate_inputs_reference)
def rotate_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    out, steps = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    signs, groups = rotation(x.device, x.dtype), x.shape[1] // BLOCK
    _rotate_inputs[(len(x),)](x, signs, out, steps, groups, launch_pdl=dependent_launch())
    return out, steps

"""A few tokens times a few rows, as in a router. Its time is all latency, so every row gets a program."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import await_inputs, dependent_launch, kernel_for, release_next

MOST_ROWS, MOST_TOKENS = 256, 32


def narrow_linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


@triton.jit
def _narrow_linear(X: tl.tensor, Weight: tl.tensor, Out: tl.tensor, IN: tl.constexpr) -> None:
    row, token, k = tl.program_id(0), tl.program_id(1), tl.arange(0, triton.next_power_of_2(IN))
    weight = tl.load(Weight + row * IN + k, k < IN, 0.0).to(tl.float32)
    await_inputs()
    release_next()
    x = tl.load(X + token * IN + k, k < IN, 0.0).to(tl.float32)
    tl.store(Out + token * tl.num_programs(0) + row, tl.sum(x * weight))


@kernel_for(narrow_linear_reference)
def narrow_linear(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) > MOST_TOKENS:
        return F.linear(x, weight)
    out, warps = x.new_empty(len(x), len(weight)), min(max(triton.next_power_of_2(x.shape[1]) // 1024, 1), 16)
    _narrow_linear[len(weight), len(x)](
        x.contiguous(), weight, out, x.shape[1], num_warps=warps, launch_pdl=dependent_launch()
    )
    return out

"""The gated GELU, with optional activation sparsity."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait


def gelu_gate_reference(gate: Tensor, up: Tensor, cutoff: float | None = None) -> Tensor:
    """Computes gelu(gate) * up. A `cutoff` first keeps only what is so many deviations above the mean."""
    x = gate.float()
    if cutoff is not None:
        x = (x - x.mean(1, keepdim=True) - cutoff * x.std(1, correction=0, keepdim=True)).relu()
    return (F.gelu(x, approximate="tanh") * up).to(gate.dtype)


@triton.jit
def _gelu_gate(
    Gate: tl.tensor, Up: tl.tensor, Out: tl.tensor, GATE_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, CUTOFF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < WIDTH
    pdl_wait()
    pdl_launch_dependents()
    x = tl.load(Gate + token * GATE_STRIDE + channel, mask, 0.0).to(tl.float32)
    up = tl.load(Up + token * UP_STRIDE + channel, mask)
    if CUTOFF is not None:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
        x = tl.maximum(x - CUTOFF * tl.sqrt(tl.sum(x * x) / WIDTH), 0.0)
    # (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
    x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    tl.store(Out + token * WIDTH + channel, x * up.to(tl.float32), mask)


@kernel_for(gelu_gate_reference)
def gelu_gate(gate: Tensor, up: Tensor, cutoff: float | None = None) -> Tensor:
    tokens, width = gate.shape
    out = gate.new_empty(tokens, width)
    block = 1024 if cutoff is None else triton.next_power_of_2(width)
    _gelu_gate[tokens, triton.cdiv(width, block)](
        gate, up, out, gate.stride(0), up.stride(0), width, cutoff, block,
        num_warps=min(max(block // 512, 4), 32), launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out

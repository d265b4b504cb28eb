"""SwiGLU, as a kernel of its own and as the epilogue of a GEMM. Both give the same bits."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, dtype: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Computes silu(gate) * up, from inputs rounded to `dtype` as if a GEMM had stored them."""
    gate, up = gate.to(dtype).to(tl.float32), up.to(dtype).to(tl.float32)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT)
    return gate * tl.sigmoid(gate) * up


def silu_gate_reference(x: Tensor, limit: float | None = None) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (F.silu(gate) * up).to(x.dtype)


@triton.jit
def _silu_gate(
    X: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, Gate = channel < WIDTH, X + token * 2 * WIDTH + channel
    pdl_wait()
    pdl_launch_dependents()
    gate, up = tl.load(Gate, mask), tl.load(Gate + WIDTH, mask)
    tl.store(Out + token * WIDTH + channel, swiglu(gate, up, X.dtype.element_ty, LIMIT), mask)


@kernel_for(silu_gate_reference)
def silu_gate(x: Tensor, limit: float | None = None) -> Tensor:
    tokens, width, block = len(x), x.shape[1] // 2, 2048
    out = x.new_empty(tokens, width)
    _silu_gate[tokens, triton.cdiv(width, block)](x, out, width, limit, block, launch_pdl=dependent_launch())
    return out

"""The output gate of gated attention."""

import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait

BLOCK = 1024


def gate_heads_reference(attended: Tensor, qkv: Tensor) -> Tensor:
    """Multiplies each head [tokens, heads, dim] by the sigmoid of its gate, which follows its query."""
    gates = qkv[:, 1 : 2 * attended.shape[1] : 2]
    return (attended * gates.float().sigmoid()).to(attended.dtype)


@triton.jit
def _gate_heads(
    Attended: tl.tensor, QKV: tl.tensor, Out: tl.tensor, QKV_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < WIDTH
    pdl_wait()
    pdl_launch_dependents()
    gates = tl.load(QKV + token * QKV_STRIDE + (channel // DIM + 1) * DIM + channel, mask).to(tl.float32)
    attended = tl.load(Attended + token * WIDTH + channel, mask).to(tl.float32)
    tl.store(Out + token * WIDTH + channel, attended * tl.sigmoid(gates), mask)


@kernel_for(gate_heads_reference)
def gate_heads(attended: Tensor, qkv: Tensor) -> Tensor:
    tokens, heads, dim = attended.shape
    out = attended.new_empty(tokens, heads, dim)
    _gate_heads[tokens, triton.cdiv(heads * dim, BLOCK)](
        attended.contiguous(), qkv, out, qkv.stride(0), heads * dim, dim, BLOCK, launch_pdl=dependent_launch()
    )
    return out

"""Attention over exact keys and values: the definition, and one tile of it inside a kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import padded
from arc.kernels.dispatch import NO_SCORE


def attention_reference(queries: Tensor, rows: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Queries [n, heads, dim] over rows [m, kv_heads, 2, dim], where `visible` [n, m] allows."""
    keys, values = rows.float().permute(2, 1, 0, 3)[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1).to(queries.dtype)


@triton.jit
def no_tiles(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax (out, top, mass) that has seen nothing."""
    return (
        tl.zeros([ROWS, padded(DIM)], tl.float32),
        tl.full([ROWS], NO_SCORE, tl.float32),
        tl.zeros([ROWS], tl.float32),
    )


@triton.jit
def attend_tile(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: float, out: tl.tensor,
    top: tl.tensor, mass: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a tile to a running softmax in base 2, whose result is `out / mass`. `visible` may be None."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    keep = tl.exp2(top - new_top)
    weights = tl.exp2(scores * scale - new_top[:, None])
    out = tl.dot(weights.to(values.dtype), values, out * keep[:, None], input_precision="ieee")
    return out, new_top, mass * keep + tl.sum(weights, 1)

"""Many tokens times a plain matrix, summed in the segments of `gemm`, which cuBLAS cannot do. For Hopper."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from arc.kernels.dispatch import kernel_for
from arc.kernels.formats.weight_codes import GROUP
from arc.kernels.gemm.gemm import BAND

TILE = tl.constexpr(128)  # tokens, and rows


def segmented_linear_reference(x: Tensor, weight: Tensor, segments: int) -> Tensor:
    return F.linear(x, weight)


@triton.jit(do_not_specialize=["tokens", "tiles", "groups", "segments"])
def _segmented_linear(
    X: tl.tensor_descriptor, Weight: tl.tensor_descriptor, Out: tl.tensor_descriptor, tokens: int, tiles: int,
    groups: int, segments: int,
) -> None:  # fmt: skip
    band, place = tl.program_id(0) // (BAND // TILE * tiles), tl.program_id(0) % (BAND // TILE * tiles)
    blocks = tl.cdiv(tl.minimum(tokens - band * BAND, BAND), TILE)
    token, row = band * BAND + place % blocks * TILE, place // blocks * TILE
    total, acc = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    segment, end = 1, groups // segments
    for group in range(groups):  # one loop for all the segments, so that its loads never pause
        acc = tl.dot(X.load([token, group * GROUP]), Weight.load([row, group * GROUP]).T, acc)
        if group + 1 == end:
            total += acc
            acc = tl.zeros([TILE, TILE], tl.float32)
            segment += 1
            end = segment * groups // segments
    Out.store([token, row], total.to(Out.dtype))


@kernel_for(segmented_linear_reference)
def segmented_linear(x: Tensor, weight: Tensor, segments: int) -> Tensor:
    """Computes `x @ weight.T` in 16 bits. Both sides of `weight` must be multiples of 8."""
    (rows, inputs), tile = weight.shape, TILE.value
    out, tiles = x.new_empty(len(x), rows), triton.cdiv(rows, tile)
    operands = (TensorDescriptor.from_tensor(each, [tile, GROUP.value]) for each in (x.contiguous(), weight))
    _segmented_linear[(triton.cdiv(len(x), tile) * tiles,)](
        *operands, TensorDescriptor.from_tensor(out, [tile, tile]), len(x), tiles,
        triton.cdiv(inputs, GROUP.value), segments, num_stages=3, num_warps=8,
    )  # fmt: skip
    return out

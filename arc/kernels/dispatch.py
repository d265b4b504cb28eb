"""How an operation picks between its Triton launcher and its torch reference."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

P = ParamSpec("P")
R = TypeVar("R")

LOG2_E = tl.constexpr(1.4426950408889634)
# A running maximum starts here, not at -inf, so that a fully masked tile gives no inf - inf.
NO_SCORE = tl.constexpr(-1e30)


class Op(Generic[P, R]):
    """Runs `launch` where Triton can, and `reference` elsewhere. The first tensor decides."""

    def __init__(self, reference: Callable[P, R], launch: Callable[P, R]) -> None:
        self.reference, self.launch = reference, launch

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0][0] if isinstance(args[0], tuple) else args[0]
        return (self.launch if runs_triton(first) else self.reference)(*args, **kwargs)


def kernel_for(reference: Callable[P, R]) -> Callable[[Callable[P, R]], Op[P, R]]:
    return functools.partial(Op, reference)


def runs_triton(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and (tensor.is_cuda or triton.knobs.runtime.interpret)


@functools.cache
def is_hopper() -> bool:
    return bool(cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0))


@functools.cache
def has_large_shared_memory() -> bool:
    """Whether a program may use 227 KB, as from sm_90 to sm_11x. Other GPUs may have only 99."""
    return bool(cuda_capability_geq(9, 0) and not cuda_capability_geq(12, 0))


@functools.cache
def dependent_launch() -> bool:
    """Whether the GPU has programmatic dependent launch (PDL), which overlaps a kernel with the one before.

    A kernel launched this way must call `pdl_wait` in every program, before it writes anything or reads what
    its predecessor wrote. It may call `pdl_launch_dependents` only after that, so that all that is older than
    a kernel's predecessor, such as a step's plan, can be read before waiting. A kernel that calls `pdl_relay`
    counts as one with its own predecessor.
    """
    return bool(cuda_capability_geq(9, 0))


@triton.jit
def pdl_wait() -> None:
    if cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()


@triton.jit
def pdl_launch_dependents() -> None:
    if cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def pdl_relay(tokens: tl.tensor) -> None:
    """As `pdl_wait` and then `pdl_launch_dependents`, but for a few tokens it releases first.

    So the GEMM after a small kernel fetches its weights beside the kernel before that one. With more tokens
    it would only get in that kernel's way.
    """
    if tokens <= 8:
        pdl_launch_dependents()
    pdl_wait()
    pdl_launch_dependents()


@triton.jit
def sortable_keys(x: tl.tensor) -> tl.tensor:
    """Maps float32s to int32 keys that sort in the same order."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ bits >> 31 & 0x7FFFFFFF


@triton.constexpr_function
def log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def ordered_sum(x: tl.tensor) -> tl.tensor:
    """Sums the rows of [m, n] by halves. `tl.sum` would add in an order that follows the tile's layout."""
    for _ in tl.static_range(log2(x.shape[1])):
        x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def prefetch(Pointers: tl.tensor) -> None:
    """Prefetches weights into L2. It may precede `pdl_wait`, since no kernel writes them."""
    if cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [Pointers], tl.int32, False, 1
        )

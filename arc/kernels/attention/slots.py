"""Tensors of slots [slots, kv_heads, 2, dim], each a token's keys and values: pages, rings and scratch.

A uint8 tensor holds e4m3 floats. Triton has that type only from sm_89, so older GPUs convert by hand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from arc.kernels.dispatch import kernel_for


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.uint8:
        return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return x.to(dtype)


def widen(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x).to(dtype)


@triton.constexpr_function
def padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


@triton.jit
def channels(DIM: tl.constexpr) -> tl.tensor:
    """A head's channels [1, padded]. Padding repeats the first ones, so loads and stores need no mask."""
    channel = tl.arange(0, padded(DIM))[None, :]
    return channel if padded(DIM) == DIM else channel % DIM


@triton.jit
def without_repeats(x: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Zeroes the padding, before a sum over channels."""
    if padded(DIM) != DIM:
        x = tl.where(tl.arange(0, padded(DIM))[None, :] < DIM, x, tl.zeros_like(x))
    return x


@triton.jit
def keys_at(
    Slots: tl.tensor, slots: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Pointers [slots, DIM] to one head's keys; its values lie DIM further. Offsets need 64 bits."""
    return Slots + (slots.to(tl.int64)[:, None] * HEADS + head) * (2 * DIM) + channels(DIM)


@triton.jit
def store(Target: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if Target.dtype.element_ty == tl.uint8:
        x = tl.minimum(tl.maximum(x.to(tl.float32), -448.0), 448.0)
        if cuda_capability_geq(8, 9):
            x = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        else:
            # Scaling by 2**-120 gives a float32 the exponent of an e4m3; then round to even.
            bits = (tl.abs(x) * 2.0**-60 * 2.0**-60).to(tl.uint32, bitcast=True)
            x = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | x.to(tl.uint32, bitcast=True) >> 31 << 7
    tl.store(Target, x.to(Target.dtype.element_ty), mask)


@triton.jit
def load(Source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Loads and widens slots. Masked ones read as 0, since a zero probability would not hide a stale NaN."""
    x = tl.load(Source, mask, 0, cache_modifier=".cg")
    if x.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            x = x.to(tl.float8e4nv, bitcast=True)
        else:
            bits = x.to(tl.uint16)
            x = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    return x.to(dtype)


@triton.jit
def load_pair(
    Keys: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return load(Keys, mask, dtype), load(Keys + DIM, mask, dtype)


def copy_slots_reference(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    """Copies slots, widening e4m3. A negative target is padding."""
    mask = target_slots >= 0
    target[target_slots[mask]] = widen(source[source_slots[mask]], target.dtype)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["SourceSlots", "TargetSlots"])
def _copy_slots(
    Source: tl.tensor, SourceSlots: tl.tensor, Target: tl.tensor, TargetSlots: tl.tensor, count: int,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index, head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    slots = tl.load(TargetSlots + index, index < count, -1)
    mask = slots >= 0
    TargetKeys = keys_at(Target, slots, head, HEADS, DIM)
    SourceKeys = keys_at(Source, tl.load(SourceSlots + index, mask), head, HEADS, DIM)
    keys, values = load_pair(SourceKeys, mask[:, None], Target.dtype.element_ty, DIM)
    tl.store(TargetKeys, keys, mask[:, None])
    tl.store(TargetKeys + DIM, values, mask[:, None])


@kernel_for(copy_slots_reference)
def copy_slots(source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
    _, heads, _, dim = source.shape
    count, block = len(source_slots), 32
    grid = (triton.cdiv(count, block), heads)
    _copy_slots[grid](source, source_slots, target, target_slots, count, heads, dim, block)

"""Kernel tests run on a GPU. `test_without_gpu` reruns them with KERNEL_TARGET set, which either runs the
kernels in Triton's interpreter ("interpreter") or only compiles them ("sm_80", "sm_90").
"""

import os

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from arc.kernels.attention.heads import finish_heads
from arc.kernels.dispatch import Op
from arc.kernels.gemm import weight_codes
from arc.kernels.kv_quant import codes as packed_codes

TARGET = os.environ.get("KERNEL_TARGET")
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_90": 227 * 1024}
# Relative errors. Packed attention rounds its query and weights to int8; the others only round to 16 bits.
# So do rotated experts their inputs, twice over.
TOLERANCES = {"packed_attention": 0.03, "plan_splits": 0, "sample": 0, "look_up": 0, "choose_entries": 0}
ROTATED_TOLERANCE = 0.025
checked = set()


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(TARGET.removeprefix("sm_")), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@triton.jit
def portable_permute_bytes(low, high, selectors):
    out = tl.zeros_like(low)
    for i in tl.static_range(4):
        selector = selectors >> 4 * i
        byte = tl.where(selector & 4 != 0, high, low) >> (selector & 3) * 8 & 255
        out |= tl.where(selector & 8 != 0, (byte >> 7) * 255, byte) << 8 * i
    return out


@triton.jit
def portable_mask_and_set(words, mask, bits):
    return words & mask | bits


@triton.jit
def half_of(words, shift):
    return (words >> shift).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def portable_multiply_add(pairs, factor, addend, BF16: tl.constexpr):
    out = tl.zeros_like(pairs)
    for shift in tl.static_range(0, 32, 16):
        result = half_of(pairs, shift) * half_of(factor, shift) + half_of(addend, shift)
        out |= result.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) << shift
    return out


if TARGET == "interpreter":
    from triton.runtime import interpreter

    packed_codes._permute_bytes = portable_permute_bytes
    weight_codes._mask_and_set, weight_codes._multiply_add = portable_mask_and_set, portable_multiply_add
    patch_tensor = interpreter._patch_lang_tensor

    def patch_for_numpy_2_4(tensor, scope):
        """The interpreter's scalars are arrays of one element, which `int` no longer takes."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_for_numpy_2_4
elif TARGET:
    triton.runtime.driver.set_active(AbsentGpu())
    compile_and_launch = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        assert compile_and_launch(self, *args, warmup=True, **kwargs).metadata.shared <= SHARED_BYTES[TARGET]

    triton.JITFunction.run = compile_only


def on_gpu_only(*values):
    return pytest.param(*values, marks=pytest.mark.skipif(bool(TARGET), reason="too slow without a GPU"))


def assert_close(got, expected, before, tolerance, name):
    """Looks at what either side wrote, so that a large untouched cache hides nothing."""
    if before is not None:
        written = ~(same(got, before) & same(expected, before))
        got, expected = got[written], expected[written]
    if got.dtype == torch.uint8:  # codes: a value on the edge between two may fall either way
        assert (got != expected).sum() <= 0.02 * got.numel(), name
    else:
        assert (got.double() - expected.double()).norm() <= tolerance * expected.double().norm(), name


def same(a, b):
    return (a == b) | ((a != a) & (b != b))


@pytest.fixture(params=[TARGET] if TARGET else [pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """While this is in use, every operation runs both ways on the same inputs, and the two must agree."""
    launching = []

    def both_ways(op, *args, **kwargs):
        if launching:  # one launcher calling another
            checked.add(op)
            return op.launch(*args, **kwargs)
        if TARGET == "interpreter" and op is finish_heads and len(args[0].qkv) > 8:
            return op.reference(*args, **kwargs)  # a program per token is slow to interpret
        before, copies = (tree_map_only(torch.Tensor, torch.clone, (args, kwargs)) for _ in range(2))
        launching.append(op)
        got = both_ways(op, *copies[0], **copies[1])
        launching.clear()
        expected = op.reference(*args, **kwargs)
        if TARGET not in SHARED_BYTES:
            name = op.launch.__name__
            rotated = name == "run_experts" and args[3].down.rotated
            tolerance = ROTATED_TOLERANCE if rotated else TOLERANCES.get(name, 0.01)
            pairs = [(a, b, None) for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True)]
            for a, b, old in pairs + list(
                zip(*map(tree_leaves, (copies, (args, kwargs), before)), strict=True)
            ):
                if isinstance(a, torch.Tensor):
                    assert_close(a, b, old, tolerance, name)
        return expected

    monkeypatch.setattr(Op, "__call__", both_ways)
    torch.manual_seed(0)
    return torch.device("cpu" if TARGET else "cuda")


@pytest.fixture
def half():
    """The interpreter has no bfloat16."""
    return torch.float16 if TARGET == "interpreter" else torch.bfloat16

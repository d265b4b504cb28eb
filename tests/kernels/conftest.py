"""Kernel tests run on a GPU. `test_without_gpu` reruns them with KERNEL_TARGET set, which runs the kernels in
Triton's interpreter ("interpreter"), only compiles them (as "sm_90"), or leaves them out ("reference").
"""

import os

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from arc.kernels.attention.heads import finish_heads
from arc.kernels.dispatch import Op
from arc.kernels.formats import weight_codes
from arc.kernels.kv_quant import codes
from tests.kernels.compare import run_and_compare

TARGET = os.environ.get("KERNEL_TARGET")
EVERY_SHAPE = "KERNEL_TARGETS" in os.environ
SHARED_BYTES = {
    f"sm_{n}": kb * 1024 for n, kb in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
KERNELS_RUN = TARGET in (None, "interpreter")
called = set()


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
def portable_twice(halves):
    return halves.to(tl.uint32) * 0x10001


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

    codes._permute_bytes = portable_permute_bytes
    weight_codes._mask_and_set, weight_codes._multiply_add = portable_mask_and_set, portable_multiply_add
    weight_codes._twice = portable_twice
    tl.condition = lambda condition, disable_licm: condition  # the interpreter would loop for ever
    patch_tensor = interpreter._patch_lang_tensor

    def patch_for_numpy_2_4(tensor, scope):
        """The interpreter's scalars are arrays of one element, which `int` no longer takes."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_for_numpy_2_4
elif TARGET in SHARED_BYTES:
    triton.runtime.driver.set_active(AbsentGpu())
    compile_and_launch = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = compile_and_launch(self, *args, warmup=True, **kwargs)
        assert kernel.metadata.shared <= SHARED_BYTES[TARGET], kernel.name

    triton.JITFunction.run = compile_only


def pytest_itemcollected(item):
    """Lets each rerun go to any worker. Other files' tests stay together, to share their fixtures."""
    if item.path.name == "test_without_gpu.py" and item.config.pluginmanager.hasplugin("xdist"):
        item.add_marker(pytest.mark.xdist_group(item.name.replace("]", "")))  # xdist misreads a "]"


def needs_fp8_arithmetic(layout):
    older = TARGET in ("sm_80", "sm_86") or (not TARGET and torch.cuda.get_device_capability() < (8, 9))
    if older and str(layout).startswith("w8a8"):
        pytest.skip("this GPU has no FP8 tensor cores")


def on_gpu_only(*values):
    return pytest.param(*values, marks=pytest.mark.skipif(bool(TARGET), reason="too slow without a GPU"))


@pytest.fixture(params=[TARGET] if TARGET else [pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """While this is in use, every operation runs both ways on the same inputs, and the two must agree.

    The test goes on with the kernel's results and writes; where no kernel runs, with the reference's.
    """

    def launch(op, *args, **kwargs):
        return op.launch(*args, **kwargs)

    def both_ways(op, *args, **kwargs):
        called.add(op)
        # A program per token is slow to interpret.
        too_slow = TARGET == "interpreter" and op is finish_heads and len(args[0].qkv) > 8
        if too_slow or TARGET == "reference":
            return op.reference(*args, **kwargs)
        with monkeypatch.context() as inside:
            inside.setattr(Op, "__call__", launch)  # for one launcher that calls another
            if KERNELS_RUN:
                return run_and_compare(op, *args, **kwargs)
            op.launch(*args, **kwargs)
        return op.reference(*args, **kwargs)

    monkeypatch.setattr(Op, "__call__", both_ways)
    torch.manual_seed(0)
    return torch.device("cpu" if TARGET else "cuda")


@pytest.fixture
def half():
    """The interpreter has no bfloat16."""
    return torch.float16 if TARGET == "interpreter" else torch.bfloat16

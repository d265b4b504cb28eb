"""The public operations, and the parts from which a family builds Triton kernels of its own."""

from arc.kernels.attention.paged_vectors import VectorLayout, load_vectors
from arc.kernels.attention.slots import padded
from arc.kernels.attention.softmax import attend_tile, init_softmax
from arc.kernels.branches import Branch
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import (
    LOG2_E,
    NO_SCORE,
    dependent_launch,
    is_hopper,
    kernel_for,
    ordered_sum,
    pdl_launch_dependents,
    pdl_relay,
    pdl_wait,
    sortable_keys,
)
from arc.kernels.formats.fp8_inputs import Fp8Inputs, gated_inputs, round_inputs, store_rounded, unrounded
from arc.kernels.gemm.activation import silu_gate
from arc.kernels.gemm.gelu import gelu_gate
from arc.kernels.gemm.gemm import PROGRAMS
from arc.kernels.gemm.narrow_linear import narrow_linear
from arc.kernels.gemm.quant_linear import diagonal_linear
from arc.kernels.gluon import async_load
from arc.kernels.moe.experts import choose_experts, top_k_ranks
from arc.kernels.norm import add_rms_norm, rms_norm

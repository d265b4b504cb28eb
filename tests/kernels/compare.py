"""Runs an operation's kernel and its reference on the same inputs, and compares the values that they give.

Quantised bytes are decoded first. A GPU sums in another order than torch does, so a value on the edge between
two codes may fall either way: such a flip is allowed, if it is rare and goes no further than the next code.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from arc.kernels.attention.slots import widen
from arc.kernels.formats.fp8_inputs import Fp8Inputs
from arc.kernels.kv_quant.page_format import decode, levels_of
from arc.kernels.kv_quant.vectors import gather_packed

# Relative errors. Most kernels only round to 16 bits.
TOLERANCE = 0.01
PACKED_ATTENTION_TOLERANCE = 0.03  # it rounds its query and probabilities to int8
ROTATED_EXPERTS_TOLERANCE = 0.025  # they round their inputs to int8, twice over
FP8_EXPERTS_TOLERANCE = 0.02  # an activation near the edge between two e4m3 codes may fall either way
EXACT = {
    "choose_entries",
    "copy_slots",
    "find_closing",
    "look_up",
    "paged_slots",
    "plan_ring",
    "plan_splits",
    "put_entries",
    "retrace",
    "sample",
    "sort_routes",
}


def run_and_compare(op, *args, **kwargs):
    """Returns the kernel's result and leaves its writes in the arguments, for the next kernel to read."""
    before, copies = (tree_map_only(torch.Tensor, torch.clone, (args, kwargs)) for _ in range(2))
    got = op.launch(*args, **kwargs)
    expected = op.reference(*copies[0], **copies[1])
    name = op.reference.__name__.removesuffix("_reference")
    for a, b in zip(values_of(got), values_of(expected), strict=True):
        if isinstance(b, torch.Tensor):
            # Prefill leaves the tokens of no chunk unwritten, and its reference marks them with NaN.
            specified = b == b if name == "prefill_attention" else torch.ones_like(b, dtype=torch.bool)
            assert_agree(name, args, a, b, specified)
    for a, b, old in zip(*map(tree_leaves, ((args, kwargs), copies, before)), strict=True):
        # Only what either side wrote counts, so that a large untouched cache hides nothing.
        if isinstance(b, torch.Tensor) and (written := ~(same(a, old) & same(b, old))).any():
            assert_agree(name, args, a, b, written)
    return got


def values_of(result):
    leaves = tree_leaves(result, is_leaf=lambda x: isinstance(x, Fp8Inputs))
    return [x.widen() if isinstance(x, Fp8Inputs) else x for x in leaves]


def same(a, b):
    return (a == b) | ((a != a) & (b != b))


def assert_agree(name, args, got, expected, written):
    if got.dtype != torch.uint8:
        assert_close(got[written], expected[written], tolerance_of(name, args), name)
    elif name == "pack_pages":
        assert_pages_agree(got, expected, written.any(-1), *args[3:])
    elif name == "pack_vectors":
        bits, slots = args[1], torch.arange(len(got), device=got.device)
        assert_vectors_agree(*(gather_packed(x, slots, bits, torch.float32) for x in (got, expected)), bits)
    elif name == "finish_heads":
        assert_e4m3_agrees(widen(got[written], torch.float32), widen(expected[written], torch.float32))
    else:
        assert torch.equal(got, expected), f"{name}: bytes differ"


def tolerance_of(name, args):
    if name == "packed_attention":
        return PACKED_ATTENTION_TOLERANCE
    if name == "run_experts" and args[3].down.rotated:
        return ROTATED_EXPERTS_TOLERANCE
    if name == "run_experts" and args[3].down.input_group:
        return FP8_EXPERTS_TOLERANCE
    return 0 if name in EXACT else TOLERANCE


def assert_close(got, expected, tolerance, name):
    infinite = expected.isinf()
    assert torch.equal(got[infinite], expected[infinite]), f"{name}: infinities differ"
    got, expected = got[~infinite].double(), expected[~infinite].double()
    error, size = (got - expected).norm(), expected.norm()
    assert error <= tolerance * size, f"{name}: relative error {error / size:.3g}"


def assert_pages_agree(got, expected, written, table, jobs, layout):
    """`written` is [layers, pages, heads]. Head pages hold copies of the sinks, and all others are packed."""
    head_pages = table[jobs.rows[jobs.firsts == 0], 0]
    assert torch.equal(got[:, head_pages], expected[:, head_pages]), "sinks differ"
    written[:, head_pages] = False
    # Gains of 1 keep the basis orthonormal, so that a flip has the same size in every channel.
    gains = torch.ones(1, 2, layout.dim, device=got.device)
    got, expected = (decode(pages[written][:, None], gains, layout)[:, 0] for pages in (got, expected))
    assert_vectors_agree(got[:, 0], expected[:, 0], layout.key_bits)
    assert_vectors_agree(got[:, 1], expected[:, 1], layout.value_bits)


def assert_vectors_agree(got, expected, bits):
    """Compares decoded TurboQuant vectors [n, dim], each on its own."""
    errors, sizes = (got - expected).norm(dim=1), expected.norm(dim=1)
    widest_gap = levels_of(torch.arange(2**bits), bits).sort().values.diff().max().item()
    flip = widest_gap / got.shape[1] ** 0.5
    assert (errors <= 2 * flip * sizes).all(), "a vector is further off than a few flips take it"
    # Without a flip, only the last bit of a scale or of a page's int8 mean can differ. The latter moves all
    # of that page's keys a little, and so flips about one in eight of them.
    flipped = errors > 0.005 * sizes
    assert flipped.sum() <= 1 + len(got) / 6, "too many vectors differ"


def assert_e4m3_agrees(got, expected):
    gaps = (expected.abs() / 8).clamp_min(2**-9)
    assert ((got - expected).abs() <= gaps).all(), "a value is further off than the next e4m3"
    assert (got != expected).sum() <= 1 + got.numel() / 1000, "too many values differ"

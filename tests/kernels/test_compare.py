"""The comparison of kernels with references fails on damaged results, and allows what a GPU may round anew.

The "kernels" here are the references with a fault added, so these tests need no Triton.
"""

import contextlib

import pytest
import torch

from arc.kernels.attention.heads import Writes, finish_heads
from arc.kernels.dispatch import Op
from arc.kernels.kv_quant.page_format import SINKS
from arc.kernels.kv_quant.pages import pack_pages
from arc.kernels.kv_quant.vectors import pack_vectors
from arc.kernels.put_entries import put_entries
from tests.kernels.compare import run_and_compare
from tests.kernels.test_kv_quant import DIM, LAYOUT, two_pages, unrotated_heads

KEY_SCALES = slice(LAYOUT.key_scales, LAYOUT.value_scales)
VALUE_SCALES = slice(LAYOUT.value_scales, LAYOUT.mean_scale)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run_damaged(op, damage, *args):
    """Compares the reference with itself, after `damage(result, *args)` on one side."""

    def launch(*args):
        result = op.reference(*args)
        damage(result, *args)
        return result

    return run_and_compare(Op(op.reference, launch), *args)


# Of pages [4, heads, bytes]: 0 and 3 are packed, 2 is the head page, and 1 is another row's.
PAGE_FAULTS = {
    "key scales zeroed": lambda pages: pages[::3, :, KEY_SCALES].zero_(),
    "one key scale zeroed": lambda pages: pages[0, 1, KEY_SCALES][-2:].zero_(),
    "key scales 2% high": lambda pages: pages[::3, :, KEY_SCALES].view(torch.float16).mul_(1.02),
    "value scales 1% high": lambda pages: pages[::3, :, VALUE_SCALES].view(torch.float16).mul_(1.01),
    "a mean zeroed": lambda pages: pages[0, 0, LAYOUT.mean : LAYOUT.key_scales].zero_(),
    "a mean's scale zeroed": lambda pages: pages[0, 0, LAYOUT.mean_scale :][:4].zero_(),
    "a word of value codes inverted": lambda pages: pages[0, 0, LAYOUT.values :][:4].bitwise_not_(),
    "a sink's last bit": lambda pages: pages[2, 0, :1].bitwise_xor_(1),
    "a stray write": lambda pages: pages[1, 0, :1].zero_(),
}


@pytest.mark.parametrize("fault", PAGE_FAULTS)
def test_damaged_pages_fail(fault):
    def damage(_, pages, *rest):
        PAGE_FAULTS[fault](pages[0])

    with pytest.raises(AssertionError, match=r"differ|further off"):
        run_damaged(pack_pages, damage, *two_pages("cpu", torch.half))


def test_flipped_codes_pass_and_stay_in_the_pages():
    """The inputs are nudged by far more than a GPU's sums differ, so that some codes do flip."""

    def nudged(pages, exact, *rest):
        noise = 1e-4 * torch.randn_like(exact)
        noise[:, :SINKS] = 0
        pack_pages.reference(pages, exact + noise, *rest)

    pages, *rest = two_pages("cpu", torch.float32)
    expected = pages.clone()
    pack_pages.reference(expected, *rest)
    run_and_compare(Op(pack_pages.reference, nudged), pages, *rest)
    assert not torch.equal(pages[..., : LAYOUT.mean], expected[..., : LAYOUT.mean])


@pytest.mark.parametrize(("vectors", "factor"), [(slice(None), 0), (slice(1), 0), (slice(None), 1.01)])
def test_packed_vectors_with_wrong_scales_fail(vectors, factor):
    def damage(packed, *args):
        packed.view(torch.float32)[vectors, -1] *= factor

    with pytest.raises(AssertionError, match=r"differ|further off"):
        run_damaged(pack_vectors, damage, torch.randn(6, 512), 4)


@pytest.mark.parametrize(
    ("channels", "bits", "passes"),
    [(1, 1, True), (1, 0x80, False), (1, 8, False), (DIM // 8, 1, False)],
    ids=["one flip", "one sign", "one exponent", "many flips"],
)
def test_e4m3_slots_may_only_flip_rarely(channels, bits, passes):
    def damage(_, heads, cache):
        cache.storage[0, 0, 0, :channels] ^= bits

    heads = unrotated_heads(8, "cpu", torch.half)
    cache = Writes(torch.zeros(8, 2, 2, DIM, dtype=torch.uint8), torch.arange(8))
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError, match=r"differ|further off"):
        run_damaged(finish_heads, damage, heads, cache)


def test_copied_bytes_must_be_exact():
    def damage(_, entries, writes):
        writes.storage[0, 0] ^= 1

    entries = torch.randint(256, (4, 200), dtype=torch.uint8)
    with pytest.raises(AssertionError, match="bytes differ"):
        run_damaged(put_entries, damage, entries, Writes(torch.zeros_like(entries), torch.arange(4)))

"""Writing whole entries to their slots, in one tensor or two."""

import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.heads import Writes
from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait


def put_entries_reference(entries: Tensor, first: Writes, second: Writes | None = None) -> None:
    for storage, slots in filter(None, (first, second)):
        storage[slots[slots >= 0]] = entries[slots >= 0]


@triton.jit(do_not_specialize_on_alignment=["FirstSlots", "SecondSlots"])
def _put_entries(
    Entries: tl.tensor, First: tl.tensor, FirstSlots: tl.tensor, Second: tl.tensor, SecondSlots: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    index, channel = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    pdl_wait()
    pdl_launch_dependents()
    entry = tl.load(Entries + index * WIDTH + channel, channel < WIDTH)
    slot = tl.load(FirstSlots + index)
    tl.store(First + slot * WIDTH + channel, entry, (channel < WIDTH) & (slot >= 0))
    if Second is not None:
        slot = tl.load(SecondSlots + index)
        tl.store(Second + slot * WIDTH + channel, entry, (channel < WIDTH) & (slot >= 0))


@kernel_for(put_entries_reference)
def put_entries(entries: Tensor, first: Writes, second: Writes | None = None) -> None:
    count, width = entries.shape
    _put_entries[(count,)](
        entries.contiguous(), *first, *(second or (None, None)), width, launch_pdl=dependent_launch()
    )

"""The host tier's memory, and the copies to and from it, which run beside the steps."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from arc.cache.transfer import upload
from arc.types.errors import ArcError
from arc.types.step import Copy, Transfer

STAGING_BYTES = 64 << 20
WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
ALIGNMENT = max(WORDS)


class SlotLayout:
    """Where a page's parts lie in its slot. On the device a page is a piece in each layer of each store."""

    def __init__(self, views: Sequence[Tensor]) -> None:
        self.parts = [_in_words(view) for view in views if view.numel()]
        sizes = [part[0].nbytes + -part[0].nbytes % ALIGNMENT for part in self.parts]
        *self.offsets, self.bytes = accumulate(sizes, initial=0)

    def split(self, slots: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs each part with its place in these slots [count, bytes], seen in the same shape."""
        for part, offset in zip(self.parts, self.offsets, strict=True):
            place = slots[:, offset : offset + part[0].nbytes]
            yield part, place.view(part.dtype).unflatten(1, part.shape[1:])


class HostMemory:
    """Slots for each kind of page, in one pinned allocation.

    Pages are gathered into a staging buffer on the device, so that a slot crosses the bus in one copy, and
    neighbouring slots together.
    """

    def __init__(
        self, views: Sequence[Sequence[Tensor]], counts: Sequence[int], device: torch.device
    ) -> None:
        """For each kind of `Copy`, takes its memory as `Cache.views` gives it, and its number of slots."""
        self.layouts, self.device = [SlotLayout(each) for each in views], device
        sizes = [count * layout.bytes for count, layout in zip(counts, self.layouts, strict=True)]
        self.memory = torch.zeros(sum(sizes), dtype=torch.uint8)
        self.slots = [
            memory.view(count, layout.bytes)
            for memory, count, layout in zip(self.memory.split(sizes), counts, self.layouts, strict=True)
        ]
        staging_bytes = max(min(STAGING_BYTES, sum(sizes)), *(layout.bytes for layout in self.layouts))
        self.staging = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        self.done = 0  # the number of the last transfer that is known to be done
        self._in_flight: deque[tuple[int, torch.cuda.Event]] = deque()
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)  # its short kernels go ahead of a step's
            # torch's own pinned memory is rounded up to a power of two.
            if error := int(torch.cuda.cudart().cudaHostRegister(self.memory.data_ptr(), sum(sizes), 0)):
                raise ArcError(f"CUDA cannot pin the host tier (error {error}): lower --pa-host-memory-mb")
            # Also if it is never closed: CUDA would take whatever is next allocated there for pinned.
            self._unpin = weakref.finalize(self, _unpin, self.memory, self._stream)
            self._unpin.atexit = False

    def launch(self, transfer: Transfer) -> None:
        """Starts the copies, once the work that is queued on the device has run."""
        if self._stream is None:
            self._copy(transfer)
            self.done = transfer.number
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._copy(transfer)
        self._in_flight.append((transfer.number, self._stream.record_event()))

    def poll(self) -> int:
        """The number of the last transfer that is done. It does not wait."""
        while self._in_flight and self._in_flight[0][1].query():
            self.done = self._in_flight.popleft()[0]
        return self.done

    def order_after(self, done: int) -> None:
        """Puts later steps behind these transfers, which are done on the first rank but may lag here."""
        while self._in_flight and self._in_flight[0][0] <= done:
            self.done, event = self._in_flight.popleft()
            torch.cuda.current_stream().wait_event(event)

    def close(self) -> None:
        if self._stream is not None:
            self._unpin()

    def _copy(self, transfer: Transfer) -> None:
        for layout, pages, staged, runs in self._batches(transfer.stores):
            for part, place in layout.split(staged):
                place.copy_(part[pages])
            for on_device, on_host in runs:
                on_host.copy_(on_device, non_blocking=True)
        for layout, pages, staged, runs in self._batches(transfer.loads):
            for on_device, on_host in runs:
                on_device.copy_(on_host, non_blocking=True)
            for part, place in layout.split(staged):
                part[pages] = place

    def _batches(
        self, copies: list[Copy]
    ) -> Iterator[tuple[SlotLayout, Tensor, Tensor, list[tuple[Tensor, Tensor]]]]:
        """Cuts the copies to the staging buffer's size. A run is a part of it, and its slots on the host."""
        for kind, layout in enumerate(self.layouts):
            own = sorted((copy.slot, copy.page) for copy in copies if copy.kind == kind and layout.bytes)
            size = len(self.staging) // max(1, layout.bytes)
            for first in range(0, len(own), size):
                slots, pages = zip(*own[first : first + size], strict=True)
                staged = self.staging[: len(slots) * layout.bytes].view(len(slots), layout.bytes)
                runs = [(staged[a:b], self.slots[kind][slots[a] : slots[a] + b - a]) for a, b in _runs(slots)]
                yield layout, upload(pages, self.device), staged, runs


def _unpin(memory: Tensor, stream: torch.cuda.Stream) -> None:
    stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _runs(numbers: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and the end of each run of consecutive numbers."""
    breaks = [place for place in range(1, len(numbers)) if numbers[place] != numbers[place - 1] + 1]
    return zip([0, *breaks], [*breaks, len(numbers)], strict=True)


def _in_words(view: Tensor) -> Tensor:
    """The same memory [pages, layers, words], in the widest words that its alignment allows."""
    data = view.view(*view.shape[:2], -1).view(torch.uint8)
    return data.view(WORDS[math.gcd(ALIGNMENT, data.shape[2], *data.stride()[:2], data.storage_offset())])

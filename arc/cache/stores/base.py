"""What a kind of cache storage answers for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from arc.types.step import Step
from arc.types.stream import CacheType, Stream

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class CacheSettings:
    cache_type: CacheType
    page_size: int
    itemsize: int  # of the model's dtype
    rollback: int = 0  # how far a row may be written past a position that is then fed again


class Shared(NamedTuple):
    """What the cache lends a store."""

    table: Tensor  # its group's block tables [rows + 1, pages]; the last row is padding
    head_pages: int  # the table's columns that come before the tokens' pages
    scratch: Tensor  # in the model's dtype; each layer gathers its prefill contexts here in turn
    key_balance: Callable[[int], Tensor]  # see `Attention.key_balance`


class Store(ABC):
    """The memory of all the layers that declare one stream. It knows its sizes before it is opened.

    Entries are addressed by position, so rolling back is feeding a position again.
    """

    cache_types: ClassVar[tuple[CacheType, ...]] = ()  # the values of `--pa-cache-type` that it adds
    head_pages = 0  # pages that a sequence needs ahead of its tokens'
    resume_multiple = 1  # a prefix hit resumes only at a multiple of so many tokens
    chunk_multiple = 1  # a prompt is cut into chunks only at multiples of so many tokens
    exact_window = False  # a decoding query needs its recent tokens in the row's ring
    needs_length_bounds = False  # see `Step.length_bounds`

    pages: Tensor  # [layers, ...], laid out page by page along the second axis
    row_state: Tensor | None = None  # [layers, slots, ...]: a ring of `ring_slots` for each row
    ring_slots = 0

    def __init__(self, stream: Stream, layers: list[int], settings: CacheSettings) -> None:
        """`layers` are its places in the model's spec."""
        self.stream, self.layers, self.settings, self.page_size = stream, layers, settings, settings.page_size
        self.page_slots = settings.page_size // stream.stride  # a page's length along that axis

    @staticmethod
    @abstractmethod
    def holds(stream: Stream, cache_type: CacheType) -> bool:
        """Whether this is the storage of such a stream under this cache type."""

    def obstacle(self) -> str | None:
        """Why it cannot serve the stream's shape, if it cannot."""
        return None

    @property
    @abstractmethod
    def page_bytes(self) -> int:
        """What one layer keeps in one page."""

    @property
    def row_bytes(self) -> int:
        """What one layer keeps for each of `--max-seqs`, beside the pages."""
        return 0

    @property
    def state_bytes(self) -> int:
        """Of `row_bytes`, the state that cannot be cut back, which every step reads and writes.

        If it has any, a prefix hit needs a snapshot, which is as large as a row.
        """
        return 0

    def extra_scratch(self, step_tokens: int, chunks: int) -> int:
        """The tokens of scratch that it needs beyond the sum of the chunks' contexts."""
        return 0

    @abstractmethod
    def open(self, shared: Shared) -> None:
        """Takes all its device memory but the pages."""

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces its pages by so many new ones."""

    def allocate_snapshots(self, count: int) -> None:  # noqa: B027
        """Makes room for so many snapshots, if it has `state_bytes`. `Step.saves` fills them."""

    @property
    def bytes(self) -> int:
        """The memory that it has really taken."""
        return self.pages.nbytes + (0 if self.row_state is None else self.row_state.nbytes)

    def begin_step(self, step: Step, lengths: Tensor) -> None:  # noqa: B027
        """Runs on the host before each step, ahead of its admissions. `lengths` are the rows'."""

    def resume(self, rows: Tensor, lengths: Tensor) -> None:  # noqa: B027
        """Prepares rows that were just admitted, with this many tokens already in their pages."""

    def commit(self, rows: Tensor, before: Tensor, after: Tensor) -> None:  # noqa: B027
        """Learns that decoding has verified the rows' positions from `before` to `after`, a page at most."""

    def page_views(self) -> list[Tensor]:
        """Its pages' memory, as tensors [pages, layers, ...]. The host tier copies from and to these."""
        return _by_owner(self.pages, self.page_slots)

    def row_views(self) -> list[Tensor]:
        """All else that it keeps of a sequence, as tensors [rows, layers, ...]."""
        return [] if self.row_state is None else _by_owner(self.row_state, self.ring_slots)

    def snapshot_views(self) -> list[Tensor]:
        """Its snapshots, as tensors [snapshots, layers, ...]."""
        return []


def _by_owner(memory: Tensor, slots: int) -> list[Tensor]:
    """Cuts memory [layers, slots, ...] into runs of so many slots. Spare slots at its end are left out."""
    if not slots:
        return []
    count = memory.shape[1] // slots
    return [memory[:, : count * slots].unflatten(1, (count, slots)).transpose(0, 1)]

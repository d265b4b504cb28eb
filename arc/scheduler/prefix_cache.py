"""The prefix cache: where a prompt may resume, and what it offers to later ones."""

import math
from collections.abc import Callable, Container, Iterable

from arc.scheduler.group import CacheGroup
from arc.scheduler.pages import PagePool
from arc.scheduler.policy import Policy
from arc.scheduler.sequence import Sequence
from arc.scheduler.snapshots import Snapshots
from arc.types.step import Snapshot

# A chat template may write the last few tokens of a prompt otherwise once the turn is history.
TEMPLATE_TAIL = 8


class PrefixCache:
    """Decides by a sequence's page keys. The pools hold the pages and the index."""

    def __init__(self, policy: Policy, groups: list[CacheGroup], snapshots: Snapshots | None) -> None:
        """With `snapshots`, a hit ends only where one was taken."""
        self.policy, self.groups, self.snapshots = policy, groups, snapshots
        self.page_size = groups[0].page_size
        self._grid = math.lcm(policy.resume_multiple, self.page_size)  # the positions where a hit can end

    def find(self, sequence: Sequence, writers: Iterable[Sequence]) -> list[bytes] | None:
        """The keys of the pages to share. None if the step that advances `writers` will offer more."""
        if not self.policy.prefix_cache:
            return []
        first_logits = sequence.unscored.start if sequence.unscored else sequence.length - 1
        first_fed = min(first_logits, sequence.prefill_end - 1) - self.policy.lookback
        stride = self._grid // self.page_size
        most = max(0, first_fed // self.page_size) // stride * stride
        keys = self._keys(sequence, most)
        shared, hit = self._longest_hit(keys, lambda pool: pool)
        if shared < most and any(self._completes(each, keys, shared + stride - 1) for each in writers):
            return None
        sequence.junction = shared * self.page_size
        if self.snapshots and not self.snapshots.pending.keys().isdisjoint(keys[hit:]):
            return None
        return keys[:hit]

    def on_device(self, keys: list[bytes]) -> int:
        """The tokens of this hit that would be one without the host tier."""
        return self._longest_hit(keys, lambda pool: pool.index)[1] * self.page_size

    def save_snapshots(self, sequence: Sequence, start: int, end: int) -> list[Snapshot]:
        """Has a chunk save its state wherever a later prompt is likely to resume.

        That is where this one parted from an earlier one, and where its next turn or a repeat of it would.
        """
        saves = []
        for position in sorted({sequence.junction, *self._next_resumes(sequence)}):
            if self.snapshots and start < position <= end:
                key = self._keys(sequence, position // self.page_size)[-1]
                if (slot := self.snapshots.take(key)) is not None:
                    saves.append(Snapshot(sequence.row, position, slot))
        return saves

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's final pages to the prefix index, and to the host tier."""
        first, full = sequence.block_tables[0].published, self._final_pages(sequence)
        if self.policy.prefix_cache and full > first:
            keys = self._keys(sequence, full)
            for group, block_table in zip(self.groups, sequence.block_tables, strict=True):
                group.publish(block_table, keys)
            self.back_up(sequence, first)

    def back_up(self, sequence: Sequence, first: int = 0) -> None:
        """Has the host tier keep its published pages from `first` on: of a window, those that hits read."""
        keys = self._keys(sequence, sequence.block_tables[0].published)
        for group in self.groups:
            visible = group.first_visible(self._next_resumes(sequence)[0])
            group.pool.back_up(group.keys_by_column(keys, max(first, visible), head=not first).values())

    def distrust(self, sequence: Sequence) -> None:
        """Takes its pages out of the index: a NaN also spoils the positions just before it."""
        keys = self._keys(sequence, sequence.prefill_end // self.page_size)
        for group in self.groups:
            for key in group.keys_by_column(keys, 0, head=True).values():
                group.pool.discard(key)
        if self.snapshots:
            self.snapshots.discard(keys)

    def _longest_hit(
        self, keys: list[bytes], index_of: Callable[[PagePool], Container[bytes]]
    ) -> tuple[int, int]:
        """The most pages after which every group can resume, and the most that also have a snapshot."""
        resumable = set.intersection(*(group.resumable(keys, index_of(group.pool)) for group in self.groups))
        hits = [pages for pages in resumable if pages * self.page_size % self._grid == 0]
        if not self.snapshots:
            return max(hits), max(hits)
        saved = index_of(self.snapshots.pool)
        return max(hits), max(pages for pages in hits if not pages or keys[pages - 1] in saved)

    def _next_resumes(self, sequence: Sequence) -> tuple[int, int]:
        """The positions at which the conversation's next turn would resume, and a repeat of this prompt."""
        repeated = max(0, sequence.prefill_end - 1 - self.policy.lookback)
        continued = max(0, min(repeated, sequence.prefill_end - TEMPLATE_TAIL))
        return continued - continued % self._grid, repeated - repeated % self._grid

    def _completes(self, writer: Sequence, keys: list[bytes], page: int) -> bool:
        """Whether the step being planned has the writer complete this one of the pages with these keys."""
        writing = writer.block_tables[0].published <= page < self._final_pages(writer)
        return writing and self._keys(writer, page + 1)[page] == keys[page]

    def _final_pages(self, sequence: Sequence) -> int:
        """How many of its pages hold only prefilled tokens, whose entries no later step changes."""
        return min(sequence.scheduled, max(0, sequence.prefill_end - self.policy.lookahead)) // self.page_size

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        return sequence.page_keys(count, self.page_size, self.policy.lookahead)[:count]

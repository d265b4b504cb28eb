"""A cache group: the streams that live equally long, and so share their block tables."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from arc.scheduler.pages import PagePool


@dataclass
class BlockTable:
    """One sequence's pages in one group, by their column in its row on the device."""

    pages: dict[int, int] = field(default_factory=dict)
    end: int = 0  # the first column that never had a page
    kept: int = 0  # the first of its tokens' pages that the window has not left behind
    published: int = 0  # how many of its tokens' pages were offered to the prefix index


@dataclass(frozen=True)
class CacheGroup:
    """Hands out one group's pages. It counts positions, so a stream's stride makes no difference.

    A block table's first `head_pages` columns belong with its first page, and outlive the window.
    """

    pool: PagePool
    page_size: int
    window: int | None = None
    head_pages: int = 0

    def first_visible(self, position: int) -> int:
        """The oldest page that a query at this position reads."""
        return max(0, position - self.window + 1) // self.page_size if self.window else 0

    def columns(self, tokens: int) -> int:
        return self.head_pages + -(-tokens // self.page_size)

    def peak(self, tokens: int, chunk: int) -> int:
        """The most pages that a sequence holds at once, growing to `tokens` by at most `chunk` a step."""
        most = self.columns(self.window + chunk) + 1 if self.window else self.columns(tokens)
        return min(self.columns(tokens), most)

    def keys_by_column(self, keys: Sequence[bytes], first: int, head: bool) -> dict[int, bytes]:
        """The keys of the tokens' pages from `first` on, after those of the head pages if they are wanted."""
        heads = {column: keys[0] + bytes([column]) for column in range(self.head_pages) if head and keys}
        return heads | dict(enumerate(keys[first:], self.head_pages + first))

    def needed(self, keys: Sequence[bytes]) -> dict[int, bytes]:
        """The keys, by column, of all that a query reads after these pages."""
        return self.keys_by_column(keys, self.first_visible(len(keys) * self.page_size), head=True)

    def resumable(self, keys: Sequence[bytes], index: Container[bytes]) -> set[int]:
        """Each number of leading pages after which all that the next query reads is in the index."""
        counts, run = {0}, 0
        if all(key in index for key in self.keys_by_column(keys, len(keys), head=True).values()):
            for count, key in enumerate(keys, 1):
                run = run + 1 if key in index else 0
                if run >= count - self.first_visible(count * self.page_size):
                    counts.add(count)
        return counts

    def resume(self, keys: Sequence[bytes]) -> BlockTable:
        """Shares what a sequence needs to go on after these pages."""
        if not keys:
            return BlockTable()
        needed, kept = self.needed(keys), self.first_visible(len(keys) * self.page_size)
        pages = dict(zip(needed, self.pool.use(list(needed.values())), strict=True))
        return BlockTable(pages, self.head_pages + len(keys), kept, published=len(keys))

    def grow(self, block_table: BlockTable, tokens: int) -> dict[int, int]:
        columns = range(block_table.end, self.columns(tokens))
        added = dict(zip(columns, self.pool.take(len(columns)), strict=True))
        block_table.pages |= added
        block_table.end += len(added)
        return added

    def slide(self, block_table: BlockTable, position: int) -> None:
        while block_table.kept < self.first_visible(position):
            self.pool.release(block_table.pages.pop(self.head_pages + block_table.kept))
            block_table.kept += 1

    def publish(self, block_table: BlockTable, keys: Sequence[bytes]) -> None:
        """Indexes the sequence's pages that have these keys. The head pages go with the first."""
        first, block_table.published = block_table.published, len(keys)
        for column, key in self.keys_by_column(keys, first, head=not first).items():
            if column in block_table.pages:
                self.pool.publish(block_table.pages[column], key)

    def release(self, block_table: BlockTable) -> None:
        # Last page first, so that a prefix is evicted from its end and what remains can still be hit.
        for page in reversed(block_table.pages.values()):
            self.pool.release(page)

"""How many bytes the cache takes, known before anything is allocated."""

from dataclasses import dataclass

from arc.types.layouts import FP8_GROUP, PageLayout
from arc.types.stream import CacheType, Stream


@dataclass(frozen=True)
class Footprint:
    """The sizes of one cache type. `itemsize` is that of the model's dtype."""

    cache_type: CacheType
    page_size: int
    itemsize: int
    rollback: int = 0  # how far a row may be written past a position that is then fed again
    has_heads: bool = True  # whether any stream holds keys and values per head
    pinned: bool = True  # rings keep their full width, rather than follow what the sequences need

    @property
    def packs_pages(self) -> bool:
        """Heads are packed a page at a time, beside exact tokens. A latent is packed as it is written."""
        return self.cache_type.packed and self.has_heads

    @property
    def head_pages(self) -> int:
        """Pages that a sequence holds ahead of its tokens': TurboQuant keeps the exact sinks in one."""
        return int(self.packs_pages)

    @property
    def ring_tokens(self) -> int:
        """The exact window that each row owns: its current page, the one before, and its drafts."""
        return 2 * self.page_size + self.rollback if self.packs_pages else 0

    def layout(self, stream: Stream) -> PageLayout:
        return PageLayout.of(
            self.page_size, stream.head_dim, self.cache_type.key_bits, self.cache_type.value_bits
        )

    def vector_bytes(self, stream: Stream) -> int:
        width = stream.head_dim
        if stream.ring:
            return 4 * width
        if stream.row == "plain" or self.cache_type.name == "auto":
            return self.itemsize * width
        if self.cache_type.packed:
            return width * self.cache_type.key_bits // 8 + 4  # codes, and a float32 scale
        rounded = width - stream.rotary_dim
        size = rounded + 2 * stream.rotary_dim + -(-rounded // FP8_GROUP)
        return size + -size % 8

    def page_bytes(self, stream: Stream) -> int:
        if stream.row != "heads":
            rows = stream.ring.needed(0) if stream.ring else self.page_size // stream.stride
            return rows * self.vector_bytes(stream)
        if self.cache_type.packed:
            return stream.kv_heads * self.layout(stream).size
        return (
            self.page_size
            * stream.values_per_token
            * (1 if self.cache_type.name == "f8e4m3" else self.itemsize)
        )

    def ring_bytes(self, stream: Stream) -> int:
        """Per row, that is per --max-seqs."""
        if stream.ring:  # while a ring is resized, the old buffer and the new one both exist
            return stream.ring.width * self.vector_bytes(stream) * (1 if self.pinned else 2)
        if stream.row != "heads":
            return 0
        return self.ring_tokens * stream.values_per_token * self.itemsize

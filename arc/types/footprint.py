"""How many bytes the cache takes, known before anything is allocated."""

from dataclasses import dataclass

from arc.types.stream import CacheType, Stream


@dataclass(frozen=True)
class PageLayout:
    """Byte offsets within one KV head's share of a TurboQuant page. Keys' codes come first, at 0."""

    tokens: int
    dim: int
    key_bits: int
    value_bits: int

    @property
    def values(self) -> int:
        return self.key_bits * self.tokens * self.dim // 8

    @property
    def mean(self) -> int:
        return self.values + self.value_bits * self.tokens * self.dim // 8

    @property
    def key_scales(self) -> int:
        return self.mean + self.dim

    @property
    def value_scales(self) -> int:
        return self.key_scales + 2 * self.tokens

    @property
    def mean_scale(self) -> int:
        return self.value_scales + 2 * self.tokens

    @property
    def size(self) -> int:
        return self.mean_scale + 32  # eight copies, so that every head starts on a memory sector


@dataclass(frozen=True)
class Footprint:
    """The sizes of one cache type. `itemsize` is that of the model's dtype."""

    cache_type: CacheType
    page_size: int
    itemsize: int

    @property
    def head_pages(self) -> int:
        """Pages that a sequence holds ahead of its tokens': TurboQuant keeps the exact sinks in one."""
        return int(self.cache_type.packed)

    @property
    def ring_tokens(self) -> int:
        """The exact window that each row owns: its current page and the one before."""
        return 2 * self.page_size if self.cache_type.packed else 0

    def layout(self, stream: Stream) -> PageLayout:
        return PageLayout(
            self.page_size, stream.head_dim, self.cache_type.key_bits, self.cache_type.value_bits
        )

    def page_bytes(self, stream: Stream) -> int:
        if self.cache_type.packed:
            return stream.kv_heads * self.layout(stream).size
        return (
            self.page_size
            * stream.values_per_token
            * (1 if self.cache_type.name == "f8e4m3" else self.itemsize)
        )

    def ring_bytes(self, stream: Stream) -> int:
        """Per row, that is per --max-seqs."""
        return self.ring_tokens * stream.values_per_token * self.itemsize

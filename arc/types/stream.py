"""What a layer remembers, and the formats in which the cache can hold it."""

from msgspec import Struct


class Stream(Struct, frozen=True, kw_only=True):
    """One attention layer's memory: a key and a value per KV head and token, addressed by position."""

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # a query sees this many tokens, itself included; None is for ever
    drafter: bool = False  # it belongs to the drafter, whose passes are not the model's

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim


class CacheType(Struct, frozen=True):
    """A value of `--pa-cache-type`. Only TurboQuant types have bit widths."""

    name: str
    summary: str
    key_bits: int = 0
    value_bits: int = 0

    @property
    def packed(self) -> bool:
        return self.key_bits > 0


CACHE_TYPES = {
    cache_type.name: cache_type
    for cache_type in (
        CacheType("turboquant", "4-bit keys, 3-bit values", 4, 3),
        CacheType("turboquant-4", "4-bit keys, 4-bit values", 4, 4),
        CacheType("turboquant-3", "3-bit keys, 3-bit values", 3, 3),
        CacheType("turboquant-aggressive", "3-bit keys, 2-bit values", 3, 2),
        CacheType("f8e4m3", "8-bit floats"),
        CacheType("auto", "unquantised"),
    )
}

DEFAULT_PAGE_SIZE = 64
PAGE_SIZES = (4, 8, 16, 32, 64, 128, 256)
PACKED_PAGE_SIZES = (32, 64)
PACKED_HEAD_DIMS = (64, 128, 256)
PACKED_MAX_QUERY_GROUP = 16


def why_not_packed(stream: Stream, page_size: int) -> str | None:
    """The reason that TurboQuant cannot hold this stream, or None if it can."""
    if stream.head_dim not in PACKED_HEAD_DIMS:
        return f"TurboQuant needs a head size in {PACKED_HEAD_DIMS}, and this model's is {stream.head_dim}"
    if (group := stream.query_heads // stream.kv_heads) > PACKED_MAX_QUERY_GROUP:
        return f"TurboQuant serves at most {PACKED_MAX_QUERY_GROUP} query heads per KV head, not {group}"
    if page_size not in PACKED_PAGE_SIZES:
        return f"TurboQuant needs a --pa-block-size in {PACKED_PAGE_SIZES}, not {page_size}"
    return None

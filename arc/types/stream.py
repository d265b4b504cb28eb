"""What a layer remembers, and the formats in which the cache can hold it."""

from typing import Literal

from msgspec import Struct, structs

from arc.types.ranks import ALONE, Ranks


class Ring(Struct, frozen=True, kw_only=True):
    """Float32 rows that wait in a buffer of the request's own, to be read together when a group closes."""

    period: int  # a group closes after every so many tokens
    groups: int  # it then reads this many: itself and those before it
    margin: int  # the deepest rollback that the buffer must survive

    @property
    def span(self) -> int:
        return self.groups * self.period

    @property
    def width(self) -> int:
        """The most rows that the buffer holds: always, if it is pinned."""
        return self.span + self.margin

    def needed(self, length: int) -> int:
        """How many of a sequence's last rows are still to be read."""
        return self.span - self.period + length % self.period


class Stream(Struct, frozen=True, kw_only=True):
    """One thing that a layer remembers: a row for every `stride` tokens, addressed by position.

    A row is one of:
    - `heads`: a key and a value per KV head, which `Batch.attend` reads;
    - `latent`: one vector that is both key and value, held as the cache type says;
    - `plain`: one vector that no cache type rounds.

    Vectors are read by the model itself. They lie in pages, or with `ring` in a buffer per request; the pages
    of that stream's `window` then hold only what a prefix hit needs to refill the buffer.
    """

    query_heads: int = 1
    kv_heads: int = 1
    head_dim: int
    window: int | None = None  # a query sees this many tokens, itself included; None is for ever
    drafter: bool = False  # it belongs to the drafter, whose passes are not the model's
    row: Literal["heads", "latent", "plain"] = "heads"
    stride: int = 1  # only vectors can have another
    rotary_dim: int = 0  # a latent's last channels, which f8e4m3 keeps in 16 bits
    ring: Ring | None = None
    kv_ranks: Ranks = ALONE  # which of the model's KV heads these are; `share` sets it

    def share(self, ranks: Ranks) -> "Stream":
        """What one rank holds of a stream of heads. With fewer KV heads than ranks, several hold each."""
        kv = ranks.at_most(self.kv_heads)
        query_heads, kv_heads = ranks.share(self.query_heads), kv.share(self.kv_heads)
        return structs.replace(self, query_heads=query_heads, kv_heads=kv_heads, kv_ranks=kv)

    @property
    def values_per_token(self) -> int:
        if self.row == "heads":
            return 2 * self.kv_heads * self.head_dim
        return 0 if self.ring else -(-self.head_dim // self.stride)

    @property
    def page_multiple(self) -> int:
        """A page must end where a group does."""
        return self.ring.period if self.ring else self.stride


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
PACKED_LATENT_DIMS = (64, 128, 256, 512, 1024)


def why_not_packed(stream: Stream, page_size: int) -> str | None:
    """The reason that TurboQuant cannot hold this stream, or None if it can."""
    if stream.row != "heads":
        fits = stream.row == "plain" or stream.head_dim in PACKED_LATENT_DIMS
        return None if fits else f"TurboQuant needs a row size in {PACKED_LATENT_DIMS}, not {stream.head_dim}"
    if stream.head_dim not in PACKED_HEAD_DIMS:
        return f"TurboQuant needs a head size in {PACKED_HEAD_DIMS}, and this model's is {stream.head_dim}"
    if (group := stream.query_heads // stream.kv_heads) > PACKED_MAX_QUERY_GROUP:
        return f"TurboQuant serves at most {PACKED_MAX_QUERY_GROUP} query heads per KV head, not {group}"
    if page_size not in PACKED_PAGE_SIZES:
        return f"TurboQuant needs a --pa-block-size in {PACKED_PAGE_SIZES}, not {page_size}"
    return None

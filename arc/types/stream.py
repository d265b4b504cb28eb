"""What a layer remembers, and the formats in which the cache can hold it."""

import math
from typing import Literal

from msgspec import Struct, structs

from arc.types.ranks import ALONE, Ranks


class Ring(Struct, frozen=True, kw_only=True):
    """Float32 entries that wait in a ring of the request's own, to be read together when a block closes."""

    period: int  # a block closes after every so many tokens
    groups: int  # it then reads this many blocks: itself and those before it
    margin: int  # the deepest rollback that the ring must survive
    pinned: bool = True  # if not, it follows what the running sequences need, which rules out graphs

    @property
    def span(self) -> int:
        return self.groups * self.period

    @property
    def width(self) -> int:
        """The most entries that the ring holds: always, if it is pinned."""
        return self.span + self.margin

    def needed(self, length: int) -> int:
        """How many of a sequence's last entries are still to be read."""
        return self.span - self.period + length % self.period


class Recurrence(Struct, frozen=True, kw_only=True):
    """The gated delta rule's state: a matrix [key_dim, value_dim] for each value head."""

    key_heads: int  # of queries and keys; each serves some neighbouring value heads
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def head_channels(self) -> int:
        """The channels of the query, key and value that one value head reads."""
        return 2 * self.key_dim + self.value_dim

    @property
    def entry_width(self) -> int:
        """What a value head keeps of a recent token: those channels and two gates, padded for alignment."""
        return self.head_channels + 16

    def share(self, ranks: Ranks) -> "Recurrence":
        key_heads, value_heads = ranks.share(self.key_heads), ranks.share(self.value_heads)
        return structs.replace(self, key_heads=key_heads, value_heads=value_heads)


class Stream(Struct, frozen=True, kw_only=True):
    """One thing that a layer remembers: an entry for every `stride` tokens, addressed by position.

    `row` is the kind of entry:
    - `heads`: a key and a value per KV head, which `Batch.attend` reads;
    - `latent`: one vector that is both key and value, held as the cache type says;
    - `plain`: one vector that no cache type rounds;
    - `state`: none, since each token only changes the `recurrence` that `Batch.state` reaches.

    Vectors are read by the model itself. They lie in pages, or with `ring` in a ring per request; the pages
    of that stream's `window` then hold only what a prefix hit needs to refill the ring.
    """

    query_heads: int = 1
    kv_heads: int = 1
    head_dim: int
    window: int | None = None  # a query sees this many tokens, itself included; None is for ever
    drafter: bool = False  # it belongs to the drafter, whose passes are not the model's
    row: Literal["heads", "latent", "plain", "state"] = "heads"
    stride: int = 1  # only vectors can have another
    rotary_dim: int = 0  # a latent's last channels, which f8e4m3 keeps in 16 bits
    ring: Ring | None = None
    kv_ranks: Ranks = ALONE  # which of the model's KV heads these are; `share` sets it
    recurrence: Recurrence | None = None
    causal: bool = True  # if not, the tokens that a row decodes in one pass all see each other

    def share(self, ranks: Ranks) -> "Stream":
        """What one rank holds of heads, or of a state. With fewer KV heads than ranks, several hold each."""
        if self.recurrence:
            return structs.replace(self, recurrence=self.recurrence.share(ranks))
        kv = ranks.at_most(self.kv_heads)
        query_heads, kv_heads = ranks.share(self.query_heads), kv.share(self.kv_heads)
        return structs.replace(self, query_heads=query_heads, kv_heads=kv_heads, kv_ranks=kv)

    @property
    def values_per_token(self) -> int:
        if self.row == "heads":
            return 2 * self.kv_heads * self.head_dim
        return 0 if self.ring or self.recurrence else math.ceil(self.head_dim / self.stride)

    @property
    def page_multiple(self) -> int:
        """What the page size must be a multiple of, so that a page ends where a block does."""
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

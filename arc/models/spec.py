"""What is known of a model from its config.json alone."""

from collections import Counter

from msgspec import Struct

from arc.quant import METHODS
from arc.types.stream import Stream


class Weights(Struct, frozen=True):
    """Some of a model's parameters, in one format."""

    packing: str | None  # the format's name, under the name that /v1/arc/status gives this field
    held: int  # tied tensors count once
    read: int  # by a decode step of one token, so without an embedding table
    overhead: float = 0  # bytes a weight, for the padding and the scale of its row

    def bytes_per_weight(self, itemsize: int) -> float:
        return METHODS[self.packing].bytes_per_weight(itemsize) + self.overhead


class Routing(Struct, frozen=True):
    """The routed experts."""

    layers: int
    experts: int  # in each of those layers
    active: int  # for each token
    held: int  # of `experts`, on this rank
    expert: Weights  # one of them

    def surplus_bytes(self, distinct: float, itemsize: int) -> float:
        """The bytes beyond `ModelSpec.weight_bytes_per_step` of a step that reads so many in each layer."""
        surplus = self.layers * (distinct - self.uniform(1)) * self.expert.held
        return surplus * self.expert.bytes_per_weight(itemsize)

    def uniform(self, tokens: float) -> float:
        """How many of those held a step would read in each layer, if its tokens chose at random."""
        return self.held * (1 - (1 - self.active / self.experts) ** tokens)


class Residual(Struct, frozen=True):
    """A decoder's residual stream, which a drafter may tap after any of the first `tappable` layers."""

    width: int
    layers: int
    tappable: int


class ModelSpec(Struct, frozen=True, kw_only=True):
    """What the engine plans with. Under `--tp` the streams and weights are those of one rank."""

    vocab_size: int
    max_positions: int
    streams: tuple[Stream, ...]  # in the order of the layers that own them
    weights: tuple[Weights, ...]
    routing: Routing | None = None
    residual: Residual | None = None  # only a `Decoder` has one
    # For the estimate of a step's working memory: the values that a token has alive at once, in the widest
    # layer (by default as in an 8B model), and the bytes that such a layer needs for any number of tokens.
    activations: int = 50_000
    working_bytes: int = 0
    rank_counts: tuple[int, ...] = (1,)  # those that divide the model
    shares_streams: bool = False  # some layers only read other layers' streams, through `Batch.readers`
    mtp: "ModelSpec | None" = None  # the checkpoint's own drafting block, which is loaded only when asked for
    # A cache type that suits this model better than Arc's own default, with the reason that start-up gives.
    default_cache_type: tuple[str, str] | None = None
    unused_flags: tuple[str, ...] = ()  # those of the family's own that have no bearing on this checkpoint
    notices: tuple[str, ...] = ()  # what else start-up should say of this checkpoint

    @property
    def parameters(self) -> int:
        return sum(part.held for part in self.weights)

    def weight_bytes(self, itemsize: int) -> int:
        return int(sum(part.held * part.bytes_per_weight(itemsize) for part in self.weights))

    def bytes_by_format(self, dtype: str, itemsize: int) -> dict[str, int]:
        """The bytes held in each format, the most first. Unquantised weights go by their `dtype`."""
        sizes: Counter[str] = Counter()
        for part in self.weights:
            sizes[part.packing or dtype] += int(part.held * part.bytes_per_weight(itemsize))
        return dict((+sizes).most_common())

    def weight_bytes_per_step(self, itemsize: int) -> int:
        return int(sum(part.read * part.bytes_per_weight(itemsize) for part in self.weights))

    @property
    def max_rollback(self) -> int | None:
        """How far a row may be written past a position that is then fed again; None if there is no limit."""
        return min((stream.ring.margin for stream in self.streams if stream.ring), default=None)

"""What is known of a model from its config.json alone."""

from msgspec import Struct

from arc.types.packing import PackedWeights
from arc.types.stream import Stream


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_positions: int
    streams: tuple[Stream, ...]  # in the order of the layers that own them
    parameters: int  # held in memory; tied tensors count once
    parameters_per_step: int  # read by one decode step, so without an untied embedding table
    packed: tuple[PackedWeights, ...] = ()  # those of the above that are not held in the model's dtype
    shares_streams: bool = False  # some layers only read other layers' streams, through `Batch.readers`
    mtp: "ModelSpec | None" = None  # the checkpoint's own drafting block, which is loaded only when asked for
    # Defaults that suit this model better than Arc's own, each with the reason that start-up gives.
    default_cache_type: tuple[str, str] | None = None
    default_seq_len: tuple[int, str] | None = None
    notices: tuple[str, ...] = ()  # what else start-up should say of this checkpoint

    def weight_bytes(self, itemsize: int) -> int:
        saved = sum(part.parameters * (itemsize - part.bytes_each) for part in self.packed)
        return self.parameters * itemsize - int(saved)

    def weight_bytes_per_step(self, itemsize: int) -> int:
        saved = sum(part.parameters_per_step * (itemsize - part.bytes_each) for part in self.packed)
        return self.parameters_per_step * itemsize - int(saved)

    @property
    def max_rollback(self) -> int | None:
        """How far a row may be written past a position that is then fed again; None if there is no limit."""
        return min((stream.ring.margin for stream in self.streams if stream.ring), default=None)

"""What is known of a model from its config.json alone."""

from msgspec import Struct

from arc.types.stream import Stream


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_positions: int
    streams: tuple[Stream, ...]  # in the order of the layers that own them
    parameters: int  # held in memory; tied tensors count once
    parameters_per_step: int  # read by one decode step, so without an untied embedding table

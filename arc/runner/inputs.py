"""A step's inputs as one buffer of integers, which is all that a pass reads of the host's plan."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from arc.cache.inputs import Bounds, Chunk, chunk_table
from arc.types.step import Segment

PADDING, DRAFT, GENERATED, PROMPT = range(4)  # the kinds of token
KINDS = {"decode": DRAFT, "replay": GENERATED, "prefill": PROMPT}
SMALL_SIZES = (32, 64, 128, 192)
SIZE_STEP = 128  # beyond those


def padded_size(tokens: int) -> int:
    """The size at which a GPU runs a step with chunks. Graphs and cuBLAS serve only such sizes."""
    return next((size for size in SMALL_SIZES if size >= tokens), tokens + -tokens % SIZE_STEP)


def padded_sizes(most: int) -> list[int]:
    """Every size that steps of up to so many tokens are padded to."""
    return sorted({padded_size(tokens) for tokens in (*range(1, most, SMALL_SIZES[0]), most)})


class Shape(NamedTuple):
    """The sizes of a pass that has chunks, or rows that replay several generated tokens."""

    generated: int  # leading tokens that may be generated ones or drafts
    bounds: Bounds

    @property
    def length(self) -> int:
        return 3 * self.bounds.tokens + 2 * len(Chunk._fields) * self.bounds.chunks

    def holds(self, other: "Shape") -> bool:
        return other.generated <= self.generated and self.bounds.hold(other.bounds)

    def split(self, buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens' (rows, offsets from the rows' lengths, kinds), and the model's and drafter's chunks."""
        tokens, tables = buffer.tensor_split([3 * self.bounds.tokens])
        model, drafter = tables.view(2, len(Chunk._fields), -1)
        return tokens.view(3, -1), model, drafter


class Inputs:
    """The flat list of a step's segments, which are in order: those that decode, then the chunks."""

    def __init__(self, segments: Sequence[Segment], drafter_prefills: bool = False) -> None:
        self.segments, self.tokens, self.generated = segments, 0, 0
        self.chunks: list[Chunk] = []
        # A drafter that prefills takes these as chunks too, since its bits decide no answer.
        self.replays: list[Chunk] = []
        for segment in segments:
            logits_from = segment.scored.start if segment.scored else segment.end - segment.samples
            chunk = Chunk(segment.row, segment.start, segment.end, self.tokens, logits_from)
            if segment.kind == "prefill":
                self.chunks.append(chunk)
            elif segment.kind == "replay" and drafter_prefills:
                self.replays.append(chunk)
            self.tokens += segment.size
            if segment.kind != "prefill":
                self.generated = self.tokens

    def shape(self, tokens: int) -> Shape:
        """The least that holds these inputs, padded to so many tokens."""
        if not (self.replays or self.chunks):  # a chunk of padding, so that no plan is empty
            return Shape(self.generated, Bounds(tokens, 1, context=tokens, longest=tokens, logits=0))
        bounds = Bounds.of(self.replays + self.chunks, tokens)
        return Shape(self.generated, bounds._replace(logits=Bounds.of(self.chunks, tokens).logits))

    def pack(self, shape: Shape, padding_row: int) -> NDArray[np.int64]:
        tokens = np.zeros((3, shape.bounds.tokens), np.int64)
        rows, offsets, kinds = tokens[:, : self.tokens]
        sizes = np.array([segment.size for segment in self.segments], np.int64)
        tokens[0] = padding_row
        rows[:] = np.repeat([segment.row for segment in self.segments], sizes)
        offsets[:] = np.arange(self.tokens) - np.repeat(sizes.cumsum() - sizes, sizes)
        kinds[:] = np.repeat([KINDS[segment.kind] for segment in self.segments], sizes)
        kinds[(kinds == DRAFT) & (offsets == 0)] = GENERATED  # a decode feeds one token, and then drafts
        tables = [
            chunk_table(each, shape.bounds.chunks) for each in (self.chunks, self.replays + self.chunks)
        ]
        return np.concatenate([part.flatten() for part in (tokens, *tables)])

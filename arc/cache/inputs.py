"""Where a step's tokens lie: the decoding rows, and the prefill chunks.

A graph replays a pass for other tokens. So a plan takes its values from the device, and only its sizes from
the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Decodes(NamedTuple):
    """Sequences that each feed the same few generated tokens. They are the first of the step's flat list.

    A position may be fed again, after a draft there was rejected, so nothing may depend on what lies beyond
    a row's queries.
    """

    rows: Tensor
    positions: Tensor  # [sequences, queries], consecutive; a negative one is padding, and writes nowhere
    last_prompt: Tensor  # [sequences]: the last position that was prefilled
    block_ends: Tensor | None = None  # [sequences]: for a stream that is not causal, where its block ends

    @property
    def newest_seen(self) -> Tensor:
        """The last position that each query reads."""
        if self.block_ends is None:
            return self.positions
        return (self.block_ends[:, None] - 1).expand_as(self.positions).contiguous()

    def part(self, sequences: slice) -> "Decodes":
        block_ends = None if self.block_ends is None else self.block_ends[sequences]
        return Decodes(
            self.rows[sequences], self.positions[sequences], self.last_prompt[sequences], block_ends
        )

    def regroup(self, queries: int) -> "Decodes":
        """The same tokens as more sequences, each of so many queries."""
        if (parts := self.positions.shape[1] // queries) == 1:
            return self
        rows, last_prompt = (x.repeat_interleave(parts) for x in (self.rows, self.last_prompt))
        block_ends = None if self.block_ends is None else self.block_ends.repeat_interleave(parts)
        return Decodes(rows, self.positions.reshape(-1, queries), last_prompt, block_ends)


class Chunk(NamedTuple):
    """A prefill chunk."""

    row: int
    start: int
    end: int
    place: int  # of its first token, in the step's flat list
    logits_from: int  # the first position whose hidden state is used

    @property
    def size(self) -> int:
        return self.end - self.start


class Bounds(NamedTuple):
    """The most that a pass's chunks may come to, from which plans take their sizes."""

    tokens: int  # in the whole flat list
    chunks: int
    context: int  # the sum of their ends
    longest: int  # the greatest of their ends
    logits: int  # their tokens whose hidden states are used

    @classmethod
    def of(cls, chunks: Sequence[Chunk], tokens: int) -> "Bounds":
        ends = [chunk.end for chunk in chunks]
        logits = sum(chunk.end - chunk.logits_from for chunk in chunks)
        return cls(tokens, max(1, len(chunks)), sum(ends), max(ends, default=0), logits)

    def hold(self, other: "Bounds") -> bool:
        return all(theirs <= ours for theirs, ours in zip(other, self, strict=True))


def chunk_table(chunks: Sequence[Chunk], capacity: int) -> NDArray[np.int64]:
    """The chunks' fields [5, capacity]. An empty chunk is padding."""
    table = np.zeros((len(Chunk._fields), capacity), np.int64)
    table[:, : len(chunks)] = np.reshape(chunks, (-1, len(Chunk._fields))).T
    return table


class Prefills:
    """A pass's chunks, on the device."""

    def __init__(self, table: Tensor, rows: Tensor, bounds: Bounds, chunks: Sequence[Chunk] = ()) -> None:
        """`table` is a `chunk_table`. `rows` has the row of every token in the flat list."""
        self.chunk_rows, self.starts, self.ends, self.places, self.logits_from = table
        self.rows, self.bounds, self.chunks = rows, bounds, list(chunks)
        owners, positions = self.expand(self.starts, self.ends, bounds.tokens)
        places = (positions + (self.places - self.starts)[owners]).masked_fill_(positions < 0, bounds.tokens)
        # For every token in the flat list: its chunk, and its position; -1 unless it belongs to a chunk.
        self.owners, self.positions = (
            rows.new_full((bounds.tokens + 1,), -1).scatter_(0, places, x)[:-1] for x in (owners, positions)
        )

    @staticmethod
    def expand(starts: Tensor, ends: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
        """Lists the numbers from each chunk's start to its end: (its chunk, the number), padded with -1."""
        counts = (ends - starts).clamp_min_(0)
        totals, index = counts.cumsum(0), torch.arange(capacity, device=starts.device)
        owners = torch.searchsorted(totals, index, right=True).clamp_max_(len(starts) - 1)
        return owners, (index + (ends - totals)[owners]).masked_fill_(index >= totals[-1], -1)

"""Where a step's tokens lie: the decoding rows, and the prefill chunks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arc.cache.transfer import upload


class Decodes(NamedTuple):
    """Rows that each feed the same few tokens: one, or more with drafts. Only the device knows where.

    A position may be fed again, after a draft there was rejected, so nothing may depend on what lies beyond
    a row's queries.
    """

    rows: Tensor
    positions: Tensor  # [rows, queries], consecutive; a negative one is padding, and writes nowhere
    resumed: Tensor  # where each row was admitted: it computed nothing before that


class Chunk(NamedTuple):
    """A prefill chunk. Position p of its context is gathered into scratch slot `base + p`."""

    row: int
    start: int
    end: int
    resumed: int
    base: int
    logits_from: int | None = None  # the first position whose hidden state is used; by default, the last

    @property
    def size(self) -> int:
        return self.end - self.start


class Prefills(NamedTuple):
    """Some positions of prefill chunks, in one flat list."""

    chunks: list[Chunk]
    rows: Tensor  # these three have one entry per token
    positions: Tensor
    scratch_slots: Tensor

    @classmethod
    def of(cls, spans: Iterable[tuple[Chunk, int, int]], device: torch.device) -> "Prefills":
        """Lists the positions from `start` to `end` of each (chunk, start, end)."""
        chunks, tokens = [], []
        for chunk, start, end in spans:
            positions = np.arange(start, end)
            chunks.append(chunk)
            tokens.append(np.stack([np.full_like(positions, chunk.row), positions, chunk.base + positions]))
        return cls(chunks, *upload(np.concatenate(tokens, 1), device))

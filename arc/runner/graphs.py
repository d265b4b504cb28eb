"""CUDA graphs of the decode step, one per batch bucket."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from arc.cache.transfer import upload


def buckets(max_seqs: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, max_seqs, 32)]
    return [size for size in sizes if size < max_seqs] + [max_seqs]


class Graphs:
    """A step's only input is its list of rows. Capture runs on padding rows, so it changes nothing."""

    def __init__(
        self, decode: Callable[[Tensor], Tensor], max_seqs: int, padding: int, device: torch.device
    ) -> None:
        self._sizes, self._padding = buckets(max_seqs), padding
        self._rows = torch.full((max_seqs,), padding, device=device)
        self._loaded: list[int] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            decode(self._rows)  # cuBLAS sets up each stream on first use, which cannot be captured
            stream.synchronize()
            for size in reversed(self._sizes):  # the smaller ones then fit the largest one's memory
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                self._graphs[size] = graph, decode(self._rows[:size])
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def replay(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """The hidden states, and the rows on the device. The next replay overwrites both."""
        size = self._sizes[bisect_left(self._sizes, len(rows))]
        if rows != self._loaded:
            self._rows[:size] = upload(rows + [self._padding] * (size - len(rows)), self._rows.device)
            self._loaded = rows
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[: len(rows)], self._rows[: len(rows)]

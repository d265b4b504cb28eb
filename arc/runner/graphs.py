"""CUDA graphs of decode steps, one per batch bucket and number of drafts."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from arc.cache.transfer import upload

# A part of a step, given its rows and its number of drafts.
Pass = Callable[[Tensor, int], Tensor]


def buckets(max_seqs: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, max_seqs, 32)]
    return [size for size in sizes if size < max_seqs] + [max_seqs]


class Graphs:
    """A step's only input is its list of rows. Capture runs on padding rows, so it changes nothing."""

    def __init__(
        self, passes: Iterable[tuple[Pass, int]], max_seqs: int, padding: int, device: torch.device
    ) -> None:
        self._sizes, self._padding = buckets(max_seqs), padding
        self._rows = torch.full((max_seqs,), padding, device=device)
        self._loaded: list[int] = []
        self._size = 0
        self._graphs: dict[tuple[Pass, int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for run, drafts in passes:
                run(self._rows, drafts)  # cuBLAS sets up each stream on first use, which cannot be captured
                stream.synchronize()
                for size in reversed(self._sizes):  # the smaller ones then fit the largest one's memory
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._graphs[run, drafts, size] = graph, run(self._rows[:size], drafts)
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def load(self, rows: list[int]) -> Tensor:
        """Sets the rows of the replays that follow, and returns them on the device."""
        if rows != self._loaded:
            self._size = size = self._sizes[bisect_left(self._sizes, len(rows))]
            self._rows[:size] = upload(rows + [self._padding] * (size - len(rows)), self._rows.device)
            self._loaded = rows
        return self._rows[: len(rows)]

    def replay(self, run: Pass, drafts: int) -> Tensor:
        """The result, without the padding rows' part. Any later replay may overwrite it."""
        graph, result = self._graphs[run, drafts, self._size]
        graph.replay()
        return result[: len(result) // self._size * len(self._loaded)]

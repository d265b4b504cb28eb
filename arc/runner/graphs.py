"""CUDA graphs of decode steps, one per batch bucket and number of drafts."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from arc.cache.transfer import upload

# A part of a step, given its rows and its number of drafts.
Pass = Callable[[Tensor, int], Tensor]
Replay = Callable[[], Tensor]


def buckets(max_seqs: int) -> list[int]:
    sizes = [1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, max_seqs, 32)]
    return [size for size in sizes if size < max_seqs] + [max_seqs]


class Recorder:
    """Captures graphs. They share their memory, so any replay may overwrite an earlier one's result.

    Record the largest first: the smaller ones then fit in its memory.
    """

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, run: Callable[[], Tensor], rehearse: bool) -> Replay:
        """Captures `run`. Rehearse each kind of pass once: cuBLAS cannot set up a stream during capture."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if rehearse:
                run()
                self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            result = run()
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Graphs:
    """Decode graphs, whose only input is a list of rows. Capture runs on padding, and changes nothing."""

    def __init__(
        self, recorder: Recorder, passes: Iterable[tuple[Pass, int]], padding: int, device: torch.device
    ) -> None:
        """The `padding` row follows all the others."""
        self._sizes, self._padding = buckets(padding), padding
        self._rows = torch.full((padding,), padding, device=device)
        self._loaded: list[int] = []
        self._size = 0
        self._replays = {
            (run, drafts, size): recorder.record(partial(run, self._rows[:size], drafts), size == padding)
            for run, drafts in passes
            for size in reversed(self._sizes)
        }

    def load(self, rows: list[int]) -> Tensor:
        """Sets the rows of the replays that follow, and returns them on the device."""
        if rows != self._loaded:
            self._size = size = self._sizes[bisect_left(self._sizes, len(rows))]
            self._rows[:size] = upload(rows + [self._padding] * (size - len(rows)), self._rows.device)
            self._loaded = rows
        return self._rows[: len(rows)]

    def replay(self, run: Pass, drafts: int) -> Tensor:
        """Replays a pass, and returns its result without the padding rows' part."""
        result = self._replays[run, drafts, self._size]()
        return result[: len(result) // self._size * len(self._loaded)]

"""CUDA graphs of passes, each over an input buffer of its own."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from arc.cache.inputs import Bounds
from arc.runner.inputs import SIZE_STEP, Shape, padded_sizes

Replay = Callable[[], Tensor]

MAX_TOKENS = 5632
# Each graph lengthens start-up, so beyond so many tokens there is one only for every so many more.
EVERY_SIZE_UNTIL, COARSE_STEP = 2560, 1024
CHUNKS = 16  # that a graph holds; or, if that is more, one for each `SIZE_STEP` of its tokens
LONG_STEP = 1024  # tokens. Launching so many from Python costs little, if they all need logits
HISTORY = 32768  # the most tokens ahead of a replayed step's chunks; each costs every replay a little
# Rough, by arithmetic for an H100 or H200: launching a pass from Python takes about 55 ms, which is as long
# as multiplying one token by so many bytes of weights.
LAUNCH_AS_BYTES = 35 * 10**12


def buckets(max_seqs: int) -> list[int]:
    """The numbers of rows for which a step that only decodes is captured."""
    sizes = [1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, max_seqs, 32)]
    return [size for size in sizes if size < max_seqs] + [max_seqs]


def mixed_shapes(
    weight_bytes: int, step_tokens: int, max_generated: int, scratch_tokens: int, readers: bool
) -> list[Shape]:
    """The shapes in which steps with chunks are captured: those in which the GPU would wait for Python.

    They follow from arithmetic and not from timing, so that all ranks and all runs agree.
    """
    most = min(MAX_TOKENS, LAUNCH_AS_BYTES // weight_bytes)
    shapes = []
    for tokens in padded_sizes(step_tokens):
        if tokens <= most and max(0, tokens - EVERY_SIZE_UNTIL) % COARSE_STEP == 0:
            chunks, context = max(CHUNKS, tokens // SIZE_STEP), min(HISTORY + tokens, scratch_tokens)
            # What runs only on `Wanted` tokens runs on every place that might need logits.
            logits = chunks if readers or tokens >= LONG_STEP else tokens
            bounds = Bounds(tokens, chunks, context, longest=context, logits=logits)
            shapes.append(Shape(min(tokens, max_generated), bounds))
    return shapes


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
    """Graphs by kind of pass and size. Capture runs on inputs that are all padding, and changes nothing."""

    def __init__(self) -> None:
        self._recorder = Recorder()
        self._replays: dict[Hashable, dict[int, Replay]] = {}
        self._results: dict[Hashable, Tensor] = {}

    def capture(self, kind: Hashable, size: int, run: Callable[[], Tensor]) -> None:
        """Captures a pass. The sizes of one kind must come in falling order."""
        replays = self._replays.setdefault(kind, {})
        replays[size] = self._recorder.record(partial(self._into_result, kind, run), rehearse=not replays)

    def replay(self, kind: Hashable, size: int) -> Tensor:
        return self._replays[kind][size]()

    def _into_result(self, kind: Hashable, run: Callable[[], Tensor]) -> Tensor:
        """Gives all the sizes one result, where each would otherwise keep its own."""
        result = run()
        if kind not in self._results:  # in the rehearsal, so outside the graphs' memory
            self._results[kind] = torch.empty_like(result)
        return self._results[kind][: len(result)].copy_(result)

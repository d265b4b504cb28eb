"""Running independent kernels side by side, where a few tokens leave each too small to fill the GPU."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

R = TypeVar("R", covariant=True)

STREAMS = 5  # that branches take in turn
MAX_TOKENS = 512  # with more, kernels fill the GPU, and each stream would hold much memory of its own
_turns = itertools.cycle(range(1, STREAMS + 1))
_launching: list[int] = []  # within a branch, the number of its stream


@cache
def _stream(number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Branch(Generic[R]):
    """Launches `run(x, ...)` beside what the caller launches until `join`. `x` has a row for each token.

    Pass as an argument every tensor that it reads and the caller might drop: those are kept until the join.
    It must exchange nothing between ranks. What it is the first to plan with `Tokens.once` is one of its
    results, which nothing else may read before the join.
    """

    def __init__(self, run: Callable[..., R], x: Tensor, *arguments: object) -> None:
        self._kept, self._done = [x, *arguments], None
        if not x.is_cuda or len(x) > MAX_TOKENS or _launching:
            self._result = run(x, *arguments)
            return
        stream = _stream(number := next(_turns))
        # Besides making the inputs, the caller may still read the memory of this stream's earlier results.
        stream.wait_stream(torch.cuda.current_stream())
        _launching.append(number)
        try:
            with torch.cuda.stream(stream):
                self._result = run(x, *arguments)
        finally:
            _launching.pop()
        self._done = stream.record_event()

    def join(self) -> R:
        """The result, for which the caller's next kernels wait."""
        if self._done:
            self._done.wait()
        self._kept, self._done = [], None
        return self._result


def stream_number() -> int:
    """The stream on which a branch is being launched, or 0. Kernels under one number never overlap."""
    return _launching[0] if _launching else 0

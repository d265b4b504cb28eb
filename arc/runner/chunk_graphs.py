"""CUDA graphs of one prefill chunk, for sizes at which the GPU would otherwise wait for Python."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.cache.cache import Cache
from arc.cache.store import Chunk, Prefills
from arc.runner.graphs import Recorder, Replay

SIZES = (32, 64, 128, 192, *range(256, 2049, 128))
HISTORY = 16384  # the most tokens ahead of a replayed chunk; each costs every replay a little
WEIGHTS_AS_TOKENS = 200  # reading the weights takes about as long as multiplying this many tokens by them
# Launching a step from Python takes about as long as multiplying one token by this many bytes of weights.
LAUNCH_AS_BYTES = 35 * 10**12


def chunk_sizes(weight_bytes: int, most_tokens: int) -> list[int]:
    """By arithmetic and not by timing, so that all ranks and all runs agree."""
    most = min(most_tokens, LAUNCH_AS_BYTES // weight_bytes - WEIGHTS_AS_TOKENS)
    return [size for size in SIZES if size <= most]


def template(cache: Cache, size: int, page_size: int, max_seq_len: int) -> Batch:
    """A chunk that starts on a page's last token touches the most pages, and closes the most groups."""
    start = max(0, min(HISTORY, max_seq_len - size) // page_size * page_size - 1)
    chunk = Chunk(0, start, start + size, 0, 0)
    return Batch(cache, None, Prefills.of([(chunk, chunk.start, chunk.end)], cache.tables.device))


class ChunkGraphs:
    """Each is captured on a template. A real chunk's inputs are copied over its own, and padded."""

    def __init__(
        self, recorder: Recorder, run: Callable[[Batch], Tensor], templates: Sequence[Batch]
    ) -> None:
        """The `templates` are in rising order of size."""
        self._templates, self._sizes = templates, [len(batch.rows) for batch in templates]
        results: list[Tensor] = []

        def feed(batch: Batch) -> Tensor:
            hidden = run(batch)
            batch.tokens.forget_plans()  # a rehearsal's must be made again, within the graph
            if not results:  # one for all the sizes, each of which would otherwise keep its own
                results.append(torch.empty_like(hidden))
            return results[0][: len(hidden)].copy_(hidden)

        self._replays: dict[Batch, Replay] = {}
        for batch in reversed(templates):
            for tensor in batch.prefill_inputs():
                tensor.fill_(-1)
            self._replays[batch] = recorder.record(partial(feed, batch), rehearse=not results)

    def is_faster(self, sizes: Sequence[int]) -> bool:
        """Than one launch from Python, although each of these chunks reads the weights again."""
        return sum(sizes) + WEIGHTS_AS_TOKENS * (len(sizes) - 1) <= self._sizes[-1]

    def holds(self, batch: Batch) -> bool:
        held = self._template(batch)
        return batch.chunks[0].start <= held.chunks[0].start and all(
            len(given) <= len(room)
            for given, room in zip(batch.prefill_inputs(), held.prefill_inputs(), strict=True)
        )

    def replay(self, batch: Batch) -> Tensor:
        held = self._template(batch)
        for given, room in zip(batch.prefill_inputs(), held.prefill_inputs(), strict=True):
            room[: len(given)], room[len(given) :] = given, -1
        return self._replays[held]()[: len(batch.rows)].clone()

    def _template(self, batch: Batch) -> Batch:
        return self._templates[bisect_left(self._sizes, len(batch.rows))]

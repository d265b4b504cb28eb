"""CUDA graphs of one prefill chunk, for sizes at which the GPU would otherwise wait for Python."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.cache.inputs import Chunk, Prefills
from arc.cache.manager import Cache
from arc.runner.graphs import Recorder, Replay
from arc.types.step import Segment

SIZES = (32, 64, 128, 192, *range(256, 2049, 128))
HISTORY = 16384  # the most tokens ahead of a replayed chunk; each costs every replay a little
# Both are rough, by arithmetic for an H100 or H200 and a launch from Python of about 55 ms. Reading the
# weights takes as long as multiplying so many tokens by them; a launch, as one token by so many bytes.
WEIGHTS_AS_TOKENS = 200
LAUNCH_AS_BYTES = 35 * 10**12


def chunk_sizes(weight_bytes: int, most_tokens: int) -> list[int]:
    """The sizes worth a graph: by arithmetic and not by timing, so that all ranks and all runs agree."""
    most = min(most_tokens, LAUNCH_AS_BYTES // weight_bytes - WEIGHTS_AS_TOKENS)
    return [size for size in SIZES if size <= most]


def template(cache: Cache, size: int, page_size: int, max_seq_len: int) -> Batch:
    """The roomiest chunk of this size: starting on a page's last token, it touches the most pages."""
    start = max(0, min(HISTORY, max_seq_len - size) // page_size * page_size - 1)
    chunk = Chunk(0, start, start + size, 0, 0)
    return Batch(cache, None, Prefills.of([(chunk, chunk.start, chunk.end)], cache.tables.device))


class ChunkGraphs:
    """A graph for each size, captured on a template over which a real chunk's inputs are copied."""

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

    def suits(self, chunks: Sequence[Segment]) -> bool:
        """Whether to plan these for replay, in which each reads the weights again."""
        cost = sum(chunk.size for chunk in chunks) + WEIGHTS_AS_TOKENS * (len(chunks) - 1)
        return cost <= self._sizes[-1] and all(
            chunk.start <= self._template(chunk.size).chunks[0].start for chunk in chunks
        )

    def holds(self, batch: Batch) -> bool:
        """Whether the chunk's inputs fit the template's. A window's plan can be longer."""
        pairs = zip(batch.prefill_inputs(), self._template(len(batch.rows)).prefill_inputs(), strict=True)
        return all(len(given) <= len(room) for given, room in pairs)

    def replay(self, batch: Batch) -> Tensor:
        held = self._template(len(batch.rows))
        for given, room in zip(batch.prefill_inputs(), held.prefill_inputs(), strict=True):
            room[: len(given)], room[len(given) :] = given, -1
        return self._replays[held]()[: len(batch.rows)].clone()

    def _template(self, size: int) -> Batch:
        return self._templates[bisect_left(self._sizes, size)]

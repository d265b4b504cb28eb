"""Runs a step on the device. Nothing here waits for it."""

from collections.abc import Callable, Mapping
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.cache.cache import Cache
from arc.cache.store import Chunk, Decodes, Prefills
from arc.cache.transfer import upload
from arc.kernels.sample import sample
from arc.layers.model import CausalLM
from arc.runner.graphs import Graphs
from arc.runner.logits import TokenMask, adjust
from arc.runner.readback import Readback
from arc.runner.rows import Rows
from arc.types.request import Limits
from arc.types.step import Segment, Step

SCORE_BLOCK = 256  # prompt positions whose logits exist at once


class Runner:
    def __init__(self, model: CausalLM, cache: Cache, rows: Rows, limits: Limits) -> None:
        self.model, self.cache, self.rows, self.limits = model, cache, rows, limits
        self.device = rows.device
        self.graphs: Graphs | None = None
        # Shown whole distributions of scored prompts, as (request id, first, logprobs [n, vocab]):
        # row i is that of prompt[first + i].
        self.observer: Callable[[str, int, Tensor], None] | None = None

    @torch.inference_mode()
    def launch(self, step: Step, masks: Mapping[str, TokenMask]) -> Readback:
        self.rows.apply(step, self.cache)
        readback = Readback()
        if step.segments:
            singles = [segment for segment in step.segments if segment.size == 1]
            chunks = [segment for segment in step.segments if segment.size > 1]
            if self.graphs and not chunks:
                hidden, rows = self.graphs.replay([segment.row for segment in singles])
                step.counts["graph_steps"] += 1
            else:
                rows = upload([segment.row for segment in singles + chunks], self.device)
                hidden = self.forward(rows[: len(singles)], chunks)
            self._score(hidden, singles + chunks, readback)
            self._draw(hidden, rows, singles + chunks, masks, readback)
        return readback.seal(self.device)

    def forward(self, decoding: Tensor, chunks: list[Segment] | None = None) -> Tensor:
        """Feeds one token of each row in `decoding`, then the chunks, and advances the rows' lengths."""
        rows = self.rows
        before = rows.lengths[decoding]
        decodes = Decodes(decoding, before[:, None], rows.resumed[decoding]) if len(decoding) else None
        batch = Batch(self.cache, decodes, self._prefills(chunks) if chunks else None)
        hidden = self.model(rows.tokens[batch.rows, batch.positions], batch)
        if decodes:
            self.cache.settle(decoding, before, before + 1)
        rows.lengths.index_add_(0, batch.rows, (batch.positions >= 0).long())
        return hidden

    def _prefills(self, segments: list[Segment]) -> Prefills:
        spans, base = [], 0
        for _, row, start, size, _, _ in segments:
            spans.append(
                (Chunk(row, start, start + size, self.rows.resumed_on_host[row], base), start, start + size)
            )
            base += start + size
        return Prefills.of(spans, self.device)

    def _draw(
        self,
        hidden: Tensor,
        rows: Tensor,
        segments: list[Segment],
        masks: Mapping[str, TokenMask],
        readback: Readback,
    ) -> None:
        if len(hidden) > len(segments) or not all(segment.samples for segment in segments):
            ends = accumulate(segment.size for segment in segments)
            lasts = [
                (end - 1, segment.row) for end, segment in zip(ends, segments, strict=True) if segment.samples
            ]
            if not lasts:
                return
            index, rows = upload(np.transpose(lasts), self.device)
            hidden, segments = hidden[index], [segment for segment in segments if segment.samples]
        tables, logits = self.rows, self.model.logits(hidden)
        adjusted = adjust(logits, segments, tables.tokens, self.limits, masks)
        tokens = sample(adjusted, rows, tables.settings, tables.seeds, tables.lengths[rows])
        tables.tokens[rows, tables.lengths[rows]] = tokens.int()
        readback.add_tokens([segment.request.id for segment in segments], tokens)
        if asking := [i for i, segment in enumerate(segments) if segment.request.logprobs is not None]:
            index = upload(asking, self.device)
            logprobs = logits[index].log_softmax(-1, dtype=torch.float32)
            readback.add_logprobs(
                [segments[i].request for i in asking], tokens[index], logprobs, of_prompt=False
            )

    def _score(self, hidden: Tensor, segments: list[Segment], readback: Readback) -> None:
        scored, offset = [], 0
        for request, _, start, size, _, positions in segments:
            scored += [(request, position + 1, offset + position - start) for position in positions]
            offset += size
        for first in range(0, len(scored), SCORE_BLOCK):
            block = scored[first : first + SCORE_BLOCK]
            index, tokens = upload(
                np.transpose([(i, request.prompt[at]) for request, at, i in block]), self.device
            )
            logprobs = self.model.logits(hidden[index]).log_softmax(-1, dtype=torch.float32)
            readback.add_logprobs([request for request, _, _ in block], tokens, logprobs, of_prompt=True)
            if self.observer:
                for request_id, group in groupby(enumerate(block), lambda entry: entry[1][0].id):
                    (row, (_, at, _)), *rest = group
                    self.observer(request_id, at, logprobs[row : row + 1 + len(rest)])

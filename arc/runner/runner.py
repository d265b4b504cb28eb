"""Runs a step on the device. Nothing here waits for it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from arc.cache.batch import Batch
from arc.cache.inputs import Chunk, Prefills
from arc.cache.manager import Cache
from arc.cache.transfer import upload
from arc.layers.experts import track_use
from arc.models.causal_lm import CausalLM
from arc.runner.chunk_graphs import ChunkGraphs, template
from arc.runner.graphs import Graphs, Pass, Recorder
from arc.runner.logits import Draws, TokenMask, adjust
from arc.runner.readback import Readback
from arc.runner.rows import Rows
from arc.runner.scoring import Observer, score_prompts
from arc.types.request import Limits
from arc.types.step import Segment, Step

if TYPE_CHECKING:
    from arc.speculative.verifier import Verifier


class Runner:
    def __init__(
        self, model: CausalLM, cache: Cache, rows: Rows, limits: Limits, verifier: "Verifier | None" = None
    ) -> None:
        self.model, self.cache, self.rows, self.limits, self.verifier = model, cache, rows, limits, verifier
        self.device = rows.device
        self.graphs: Graphs | None = None
        self.chunk_graphs: ChunkGraphs | None = None
        self._experts_used = track_use(model)
        self.observer: Observer | None = None

    def capture(self, depths: Iterable[int], chunk_sizes: list[int], page_size: int) -> None:
        recorder = Recorder()
        if chunk_sizes:
            templates = [
                template(self.cache, size, page_size, self.limits.max_seq_len) for size in chunk_sizes
            ]
            self.chunk_graphs = ChunkGraphs(recorder, self._run_model, templates)
        passes: list[tuple[Pass, int]] = []
        for drafts in sorted(depths, reverse=True):
            passes.append((self.forward, drafts))
            if self.verifier and drafts:
                passes.append((self.verifier.accept, drafts))
        self.graphs = Graphs(recorder, passes, self.rows.padding, self.device)

    @torch.inference_mode()
    def launch(self, step: Step, masks: Mapping[str, TokenMask]) -> Readback:
        """Queues a step's work on the device, and returns the means to read its results."""
        for store in self.cache.stores.values():
            if store.needs_length_bounds:
                store.begin_step(step, self.rows.lengths)
        self.rows.apply(step, self.cache)
        readback = Readback()
        if not step.segments:
            return readback.seal(self.device)
        decodes = [segment for segment in step.segments if segment.decodes]
        chunks = [segment for segment in step.segments if not segment.decodes]
        drafts = step.drafts if decodes else 0
        replayed = self._replayable(chunks)
        graphs = self.graphs if len(replayed) == len(chunks) else None
        if graphs:
            rows = graphs.load([segment.row for segment in decodes])
            hidden = self._replay(graphs if decodes else None, drafts, replayed)
            step.counts.update(graph_steps=int(bool(decodes)), graph_chunks=len(chunks))
        else:
            rows = upload([segment.row for segment in decodes], self.device)
            hidden = self.forward(rows, drafts, chunks)
        score_prompts(self.model.logits, hidden, decodes + chunks, readback, self.observer)
        if any(segment.samples for segment in step.segments):
            hidden, draws = self._draws(hidden, rows, decodes + chunks)
            logits = self.model.logits(hidden)
            adjusted = adjust(logits, draws, self.rows.tokens, self.limits, masks)
            drawn = self.rows.draw(adjusted, draws.rows, draws.positions)
            tokens = self._keep(drawn, draws, rows, drafts, graphs)
            readback.add_draws([segment.request for segment in draws.segments], tokens, logits)
        if self._experts_used is not None:
            if not chunks:
                readback.add_experts(self._experts_used)
            self._experts_used.zero_()
        return readback.seal(self.device)

    def forward(self, decoding: Tensor, drafts: int = 0, chunks: list[Segment] | None = None) -> Tensor:
        """Feeds the next token and the drafts of each row in `decoding`, then the chunks.

        Lengths advance by all but the drafts, which are not yet verified.
        """
        if self.verifier and drafts:
            self.verifier.drafter.propose(decoding, drafts)
        decodes = self.rows.decodes(decoding, 0, 1 + drafts) if len(decoding) else None
        batch = Batch(self.cache, decodes, self._prefills(chunks) if chunks else None)
        return self._advance(batch, self._run_model(batch), drafts)

    def _run_model(self, batch: Batch) -> Tensor:
        return self.model(self.rows.tokens[batch.rows, batch.positions], batch)

    def _advance(self, batch: Batch, hidden: Tensor, drafts: int = 0) -> Tensor:
        """Moves the rows' lengths past a pass's tokens, but not its drafts, and returns `hidden`."""
        decodes, prefills, lengths = batch.decodes, batch.prefills, self.rows.lengths
        if self.verifier and (drafts or prefills):
            self.verifier.drafter.observe(batch, hidden)
        if decodes:
            before = decodes.positions[:, 0]
            self.cache.commit(decodes.rows, before, before + 1)
            lengths.index_add_(0, decodes.rows, (before >= 0).long())
        if prefills:
            lengths.index_add_(0, prefills.rows, torch.ones_like(prefills.rows))
        return hidden

    def _replayable(self, chunks: list[Segment]) -> list[Batch]:
        """A batch for each chunk, if graphs should serve all of them; otherwise none."""
        graphs = self.chunk_graphs
        # A further pass would read most experts again, or launch a drafter from Python again.
        drafter_prefills = any(stream.drafter for stream in self.cache.stores)
        costly = len(chunks) > 1 and (self._experts_used is not None or drafter_prefills)
        if costly or not (graphs and graphs.suits(chunks)):
            return []
        batches = [Batch(self.cache, None, self._prefills([chunk])) for chunk in chunks]
        return batches if all(map(graphs.holds, batches)) else []

    def _replay(self, decoding: Graphs | None, drafts: int, chunks: list[Batch]) -> Tensor:
        """As `forward`, but the loaded rows and then each chunk take a pass of their own."""
        parts = [decoding.replay(self.forward, drafts)] if decoding else []
        if not (chunks and self.chunk_graphs):
            return parts[0]
        parts = [part.clone() for part in parts]
        parts += [self._advance(batch, self.chunk_graphs.replay(batch)) for batch in chunks]
        return torch.cat(parts)

    def _prefills(self, segments: list[Segment]) -> Prefills:
        spans, base = [], 0
        for segment in segments:
            logits_from = segment.scored.start if segment.scored else segment.end - segment.samples
            resumed = self.rows.resumed_on_host[segment.row]
            chunk = Chunk(segment.row, segment.start, segment.end, resumed, base, logits_from)
            spans.append((chunk, chunk.start, chunk.end))
            base += chunk.end
        return Prefills.of(spans, self.device)

    def _draws(self, hidden: Tensor, decoding: Tensor, segments: list[Segment]) -> tuple[Tensor, Draws]:
        """The hidden states from which tokens are drawn: every query of a decode, and a chunk's last."""
        # A decode's start lacks at most the drafts of the step in flight.
        in_flight = self.verifier.max_depth if self.verifier else 0
        longest = max(segment.end for segment in segments) + in_flight
        if len(hidden) == len(decoding) and all(segment.samples for segment in segments):
            return hidden, Draws(segments, decoding, self.rows.lengths[decoding], longest)
        picks, drawing, end = [], [], 0
        for segment in segments:
            end += segment.size
            if not segment.samples:
                continue
            count = segment.size if segment.decodes else 1
            picks += [(end - count + query, segment.row, query) for query in range(count)]
            drawing += [segment] * count
        index, rows, queries = upload(np.transpose(picks), self.device)
        return hidden[index], Draws(drawing, rows, self.rows.lengths[rows] + queries, longest)

    def _keep(
        self, drawn: Tensor, draws: Draws, decoding: Tensor, drafts: int, graphs: Graphs | None
    ) -> Tensor:
        """Adds the new tokens to the rows' table. Those after a rejected draft become -1."""
        verified = len(decoding) * (1 + drafts) if drafts else 0
        if verified < len(drawn):
            self.rows.write(draws.rows[verified:], draws.positions[verified:], drawn[verified:])
        if self.verifier and drafts:
            self.verifier.drawn[: len(decoding), : 1 + drafts] = drawn[:verified].view(-1, 1 + drafts)
            accept = self.verifier.accept
            kept = graphs.replay(accept, drafts) if graphs else accept(decoding, drafts)
            drawn[:verified] = kept.flatten()
        return drawn

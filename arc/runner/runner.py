"""Runs a step on the device. Nothing here waits for it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from arc.cache.host import HostMemory
from arc.cache.transfer import upload
from arc.layers.experts import track_use
from arc.runner.inputs import Inputs
from arc.runner.logits import Draws, TokenMask, adjust
from arc.runner.passes import Passes
from arc.runner.readback import Readback
from arc.runner.scoring import Observer, score_prompts
from arc.types.request import Limits
from arc.types.step import Segment, Step

ORDER = {"decode": 0, "replay": 1, "prefill": 2}  # of segments in the flat list


class Runner:
    def __init__(self, passes: Passes, limits: Limits) -> None:
        self.passes, self.limits = passes, limits
        self.model, self.cache, self.rows, self.verifier = (
            passes.model,
            passes.cache,
            passes.rows,
            passes.verifier,
        )
        self.device = self.rows.device
        self._experts_used = track_use(self.model)
        self.observer: Observer | None = None
        self.host: HostMemory | None = None

    @torch.inference_mode()
    def launch(self, step: Step, masks: Mapping[str, TokenMask]) -> Readback:
        """Queues a step's work on the device, and returns the means to read its results."""
        if self.host:
            self.host.order_after(step.transfers_done)
        readback = self._compute(step, masks)
        if self.host and step.transfer:
            self.host.launch(step.transfer)
        return readback

    def _compute(self, step: Step, masks: Mapping[str, TokenMask]) -> Readback:
        for store in self.cache.stores.values():
            store.begin_step(step, self.rows.lengths)
        self.rows.apply(step, self.cache)
        readback = Readback()
        if not step.segments:
            return readback.seal(self.device)
        segments = sorted(step.segments, key=lambda segment: ORDER[segment.kind])
        decoding = self.passes.load([segment.row for segment in segments if segment.kind == "decode"])
        drafts, only_decodes = step.drafts if len(decoding) else 0, len(decoding) == len(segments)
        if self.verifier and drafts:
            self.passes.on_rows(self.verifier.propose, drafts)
        if only_decodes:
            hidden, replayed = self.passes.on_rows(self.passes.decode, drafts), self.passes.graphs is not None
        else:
            hidden, replayed = self.passes.mixed(Inputs(segments))
        if replayed:
            step.counts.update(
                graph_steps=int(bool(len(decoding))), graph_chunks=len(segments) - len(decoding)
            )

        score_prompts(self.model.logits, hidden, segments, readback, self.observer)
        if any(segment.samples for segment in segments):
            hidden, draws = self._draws(hidden, decoding, segments)
            logits = self.model.logits(hidden)
            adjusted = adjust(logits, draws, self.rows.tokens, self.limits, masks)
            drawn = self.rows.draw(adjusted, draws.rows, draws.positions)
            tokens = self._keep(drawn, draws, len(decoding), drafts)
            readback.add_draws([segment.request for segment in draws.segments], tokens, logits)
        if self._experts_used is not None:
            if only_decodes:
                readback.add_experts(self._experts_used)
            self._experts_used.zero_()
        return readback.seal(self.device)

    def _draws(self, hidden: Tensor, decoding: Tensor, segments: list[Segment]) -> tuple[Tensor, Draws]:
        """The hidden states from which tokens are drawn: every query of a decode, and a chunk's last."""
        # A decode's start lacks at most the drafts of the step in flight.
        in_flight = self.verifier.max_depth if self.verifier else 0
        longest = max(segment.end for segment in segments) + in_flight
        if len(hidden) == len(decoding):
            return hidden, Draws(segments, decoding, self.rows.lengths[decoding], longest)
        picks, drawing, end = [], [], 0
        for segment in segments:
            end += segment.size
            if segment.samples:
                count = segment.size if segment.kind == "decode" else 1
                picks += [(end - count + query, segment.row, query) for query in range(count)]
                drawing += [segment] * count
        index, rows, queries = upload(np.transpose(picks), self.device)
        return hidden[index], Draws(drawing, rows, self.rows.lengths[rows] + queries, longest)

    def _keep(self, drawn: Tensor, draws: Draws, decoding: int, drafts: int) -> Tensor:
        """Adds the new tokens to the rows' table. Those after a rejected draft become -1."""
        verified = decoding * (1 + drafts) if drafts else 0
        if verified < len(drawn):
            self.rows.write(draws.rows[verified:], draws.positions[verified:], drawn[verified:])
        if self.verifier and drafts:
            self.verifier.drawn[:decoding, : 1 + drafts] = drawn[:verified].view(-1, 1 + drafts)
            drawn[:verified] = self.passes.on_rows(self.verifier.accept, drafts).flatten()
        return drawn

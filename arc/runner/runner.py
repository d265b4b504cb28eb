"""Runs a step on the device. Nothing here waits for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from arc.cache.host import HostMemory
from arc.cache.transfer import upload
from arc.layers.experts import track_use
from arc.runner.logits import Draws, TokenMasks, adjust
from arc.runner.passes import Passes
from arc.runner.readback import Drafts, Readback
from arc.runner.scoring import Observer, score_prompts
from arc.types.request import Limits
from arc.types.step import Segment, Step

ORDER = {"decode": 0, "replay": 1, "prefill": 2}  # of segments in the flat list


@dataclass
class Fed:
    """A step whose pass is launched, and whose draw is not."""

    step: Step
    readback: Readback = field(default_factory=Readback)
    decoding: int = 0  # rows; their draws come first
    draws: Draws | None = None
    logits: Tensor | None = None  # one row for each of the draws
    drafts: Drafts | None = None  # if any mask depends on them

    @torch.inference_mode()
    def next_logits(self, segment: Segment) -> Tensor:
        """A copy of the logits of a segment's first draw."""
        assert self.draws and self.logits is not None
        return self.logits[[each.row for each in self.draws.segments].index(segment.row)].clone()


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

    def launch(self, step: Step, masks: Mapping[str, TokenMasks]) -> Readback:
        """Queues a step's work on the device, and returns the means to read its results."""
        return self.draw(self.feed(step), masks)

    @torch.inference_mode()
    def feed(self, step: Step) -> Fed:
        """The first half of `launch`: all that needs no mask."""
        if self.host:
            self.host.order_after(step.transfers_done)
        for store in self.cache.stores.values():
            store.begin_step(step, self.rows.lengths)
        self.rows.apply(step, self.cache)
        if self.model.adapter_pool:
            for slot, name in step.adapter_loads:
                self.model.adapter_pool.load(slot, name)
        fed, segments = Fed(step), sorted(step.segments, key=lambda segment: ORDER[segment.kind])
        rows = [segment.row for segment in segments if segment.kind == "decode"]
        if self.verifier:
            self._draft(fed, rows)
        if not segments:
            return fed
        decoding, only_decodes = self.passes.load(rows), len(rows) == len(segments)
        if only_decodes:
            hidden = self.passes.on_rows(self.passes.decode, step.drafts)
            replayed = self.passes.graphs is not None
        else:
            hidden, replayed = self.passes.mixed(segments)
        if replayed:
            step.counts.update(graph_steps=int(bool(rows)), graph_chunks=len(segments) - len(rows))

        score_prompts(self.model.logits, hidden, segments, fed.readback, self.observer)
        if any(segment.samples for segment in segments):
            hidden, fed.draws = self._draws(hidden, decoding, segments)
            fed.logits, fed.decoding = self.model.logits(hidden), len(rows)
        return fed

    @torch.inference_mode()
    def draw(self, fed: Fed, masks: Mapping[str, TokenMasks]) -> Readback:
        """The second half of `launch`."""
        step, readback, draws = fed.step, fed.readback, fed.draws
        if draws and fed.logits is not None:
            adjusted = adjust(fed.logits, draws, self.rows.tokens, self.limits, masks)
            drawn = self.rows.draw(adjusted, draws.rows, draws.positions)
            if masks and step.drafts:
                masked = (each for each in step.segments if each.request.id in masks)
                self.rows.limit_drafts({each.row: max(0, len(masks[each.request.id]) - 1) for each in masked})
            tokens = self._keep(drawn, draws, fed.decoding, step.drafts if fed.decoding else 0)
            readback.add_draws([segment.request for segment in draws.segments], tokens, fed.logits)
        if self._experts_used is not None and step.segments:
            if fed.decoding == len(step.segments):
                readback.add_experts(self._experts_used)
            self._experts_used.zero_()
        readback.seal(self.device)
        if self.host and step.transfer:
            self.host.launch(step.transfer)
        return readback

    def _draft(self, fed: Fed, rows: list[int]) -> None:
        """Runs the drafter ahead of the step's pass: to draft for the decoding `rows`, or to catch up."""
        step, passes, verifier = fed.step, self.passes, self.verifier
        assert verifier
        if verifier.drafter.lookback and (
            replaying := [segment.row for segment in step.segments if segment.kind == "replay"]
        ):
            passes.load(replaying)
            passes.on_rows(verifier.propose, 0)
        if not verifier.needs_drafter(rows, step.drafts, bool(step.admissions)):
            return
        decoding = passes.load(rows)
        if (confidence := passes.on_rows(verifier.propose, step.drafts)).is_floating_point():
            fed.readback.add_confidence(confidence)
        if step.drafts and any(segment.needs_mask for segment in step.segments):
            positions = self.rows.span(decoding, 1, step.drafts)
            fed.drafts = Drafts(rows, self.rows.tokens[decoding[:, None], positions])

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

"""How requests under a grammar take part in steps.

A mask depends on the token before it, which the host sees a step late. But only the draw needs the mask. So
the engine launches a step's pass, reads the step before, computes the masks while the device works, and
launches the draw. A slow mask holds up no other request: its logits are put aside, and drawn from later.
"""

from itertools import takewhile

from torch import Tensor

from arc.engine.grammar import Grammars
from arc.runner.late import LateDraw, draw_late
from arc.runner.logits import NO_MASKS, TokenMasks
from arc.runner.passes import Passes
from arc.runner.readback import Readback
from arc.runner.runner import Fed
from arc.scheduler.scheduler import Scheduler
from arc.types.request import Limits, Output, Request
from arc.types.step import Segment, Step, TokenWrite

# A row's forced tokens are fed by a slower kind of pass, and in place of its drafts. That is taken to cost
# this share of a step's tokens, so a large batch does not slow down for one row's few tokens.
FORCING_COST = 0.5


class Constraints:
    def __init__(self, grammars: Grammars, scheduler: Scheduler) -> None:
        self._grammars, self._scheduler = grammars, scheduler
        self._late: dict[str, tuple[Segment, Tensor]] = {}  # the draws that await a mask, with their logits
        self._ready: dict[str, TokenMasks] = {}  # the masks that have come for those
        self._writes: list[TokenWrite] = []

    def start(self, request: Request) -> None:
        """Pauses a constrained request until its grammar is compiled."""
        if request.grammar is not None:
            self._scheduler.paused.add(request.id)
            self._grammars.start(request.id, request.grammar)

    def forget(self, request_id: str) -> None:
        self._grammars.forget(request_id)
        self._late.pop(request_id, None)
        self._ready.pop(request_id, None)

    def collect(self, otherwise_idle: bool) -> list[Output]:
        """Takes what has come for paused requests. Returns the ends of those whose grammars failed."""
        if otherwise_idle:
            self._grammars.await_any()
        failures = []
        for request_id, guidance in self._grammars.finished():
            if isinstance(guidance, str):
                failures.append(self._fail(request_id, guidance))
            elif request_id in self._late:
                self._ready[request_id] = guidance.masks[:1]
            else:
                self._scheduler.paused.discard(request_id)
        return failures

    def draw_late(self, limits: Limits) -> tuple[Step, Readback] | None:
        """Launches the draws whose masks have come, as a step of their own."""
        if not self._ready:
            return None
        step, draws = Step(), []
        for request_id, masks in self._ready.items():
            segment, logits = self._late.pop(request_id)
            step.segments.append(segment)
            draws.append(
                LateDraw(segment.request, self._scheduler.sequences[request_id].tokens, logits, masks)
            )
        self._ready = {}
        return step, draw_late(draws, limits)

    def take_writes(self) -> list[TokenWrite]:
        """The tokens that the next step must put in the rows' table, before it hands any row on."""
        writes, self._writes = self._writes, []
        return writes

    def masks(self, fed: Fed, passes: Passes) -> tuple[dict[str, TokenMasks], list[Output]]:
        """The masks for a step's draw, and any failures. All earlier steps must have been recorded."""
        step, sequences = fed.step, self._scheduler.sequences
        segments = {s.request.id: s for s in step.segments if s.needs_mask and s.request.id in sequences}
        drafts = fed.drafts.wait() if fed.drafts else {}
        least_forced = max(1, int(FORCING_COST * fed.decoding * (1 + step.drafts)))
        for request_id, segment in segments.items():
            self._grammars.ask(request_id, drafts.get(segment.row, ()), least_forced)
        self._grammars.await_masks(list(segments))
        masks, failures, replays = {}, [], list[Segment]()
        for request_id, guidance in self._grammars.finished(list(segments)):
            segment = segments.pop(request_id)
            if isinstance(guidance, str):
                failures.append(self._fail(request_id, guidance))
            elif guidance.forced and self._force(step, segment, guidance.forced, replays, passes):
                masks[request_id] = guidance.masks[:1]
            else:
                masks[request_id] = guidance.masks
        for request_id, segment in segments.items():
            self._late[request_id] = self._scheduler.defer(step, segment), fed.next_logits(segment)
            masks[request_id] = NO_MASKS
        return masks, failures

    def record(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.finish_reason:
                self.forget(output.id)
                continue
            self._grammars.advance(output.id, output.tokens)
            if output.id in self._scheduler.paused:  # so this is a late draw, which its row has not seen
                self._scheduler.paused.remove(output.id)
                if (sequence := self._scheduler.sequences[output.id]).row >= 0:
                    self._writes.append(TokenWrite(sequence.row, len(sequence.tokens) - 1, output.tokens))

    def _force(
        self, step: Step, segment: Segment, forced: list[int], replays: list[Segment], passes: Passes
    ) -> bool:
        """Gives a request the forced tokens that follow the step's own draw, for the next step to replay.

        They need no verifying, and so no drafter. `replays` are those that the next step has so far.
        """
        request, sequence = segment.request, self._scheduler.sequences[segment.request.id]
        position = len(sequence.tokens)
        run = takewhile(lambda token: token not in sequence.stop_tokens, forced)
        tokens = list(run)[1 : sequence.limit - position]
        if not tokens or request.logprobs is not None:
            return False
        replay = Segment(request, segment.row, position, 1 + len(tokens), True, kind="replay")
        decodes = [each for each in step.segments if each.kind == "decode"]
        if passes.leaves_graphs([*decodes, *replays, replay]):
            return False
        replays.append(replay)
        self._scheduler.force(step, request.id, tokens)
        self._writes.append(TokenWrite(segment.row, position + 1, tokens))
        return True

    def _fail(self, request_id: str, error: str) -> Output:
        self._scheduler.remove(request_id)
        self.forget(request_id)
        return Output(id=request_id, finish_reason="error", error=error)

"""Decides how many tokens each request gets in the next step, and owns the pages and rows."""

import math
import time

from arc.scheduler.cohorts import Cohorts
from arc.scheduler.depth import Depth
from arc.scheduler.group import CacheGroup
from arc.scheduler.policy import Policy
from arc.scheduler.queue import WaitingQueue
from arc.scheduler.sequence import Sequence
from arc.scheduler.snapshots import Snapshots
from arc.types.errors import RequestError
from arc.types.request import Limits, Output, Request
from arc.types.step import Admission, PageWrite, Segment, Snapshot, Step, StepResult

# A chat template may write the last few tokens of a prompt otherwise once the turn is history.
TEMPLATE_TAIL = 8


class Scheduler:
    """Serves requests oldest first and preempts them newest first, so the oldest always advances.

    Steps run on the device in the order in which they were planned. That is why a row or a page can be
    handed on, and a page indexed, while the last step to touch it is still in flight.
    """

    def __init__(
        self,
        policy: Policy,
        limits: Limits,
        groups: list[CacheGroup],
        depth: Depth | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        """With `snapshots`, a prefix hit ends only where one was taken."""
        self.policy, self.limits, self.groups, self.snapshots = policy, limits, groups, snapshots
        self.depth = depth or Depth()
        self.page_size = groups[0].page_size
        self._grid = math.lcm(policy.resume_multiple, self.page_size)  # the positions where a hit can end
        self.sequences: dict[str, Sequence] = {}
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []
        self.paused: set[str] = set()  # requests that get no tokens for now, such as for want of a mask
        self._free_rows = list(reversed(range(policy.max_seqs)))
        self._cohorts = Cohorts()
        self._planned = 0
        self._step, self._tokens_left, self._prefill_left, self._scratch_left = Step(), 0, 0, 0

    def add(self, request: Request) -> None:
        self.limits.check(request)
        if request.id in self.sequences:
            raise RequestError(f"the request id {request.id!r} is in use", "id")
        self.sequences[request.id] = sequence = Sequence(request, self.limits)
        self.waiting.add(sequence)
        self._cohorts.join(request)

    def remove(self, request_id: str) -> bool:
        if (sequence := self.sequences.pop(request_id, None)) is None:
            return False
        if sequence.row >= 0:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)
        self._cohorts.leave(sequence.request)
        self.paused.discard(request_id)
        return True

    def schedule(self) -> Step | None:
        """Plans the next step; None if nothing can run."""
        step = self._step = Step()
        self._tokens_left, self._scratch_left = self.policy.step_tokens, self.policy.scratch_tokens
        self._planned += 1
        ready = [sequence for sequence in self.running if self._is_ready(sequence)]
        offered = [sequence for sequence in ready if sequence.decoding]
        # Not only those that are ready: one under a grammar sits out every other step, and waits for it too.
        mixed = any(s.decoding and not self._cohorts.holds(s.request) for s in self.running)
        self._prefill_left = (self.policy.mixed_tokens if mixed else None) or self.policy.step_tokens
        buckets = 1
        if offered and not self.policy.ragged:
            turn = min(offered, key=lambda sequence: sequence.last_decoded).scheduled
            buckets = len({sequence.scheduled for sequence in offered})
            ready = [sequence for sequence in ready if not sequence.decoding or sequence.scheduled == turn]
        if self.depth.most and (decoding := [sequence for sequence in ready if sequence.decoding]):
            able, context = sum(s.can_draft for s in decoding), sum(s.scheduled for s in decoding)
            step.drafts = self.depth.choose(len(decoding), able, context)
        for sequence in ready:
            if sequence.row >= 0:  # an older one may have just taken its pages
                self._advance(sequence)
        while self.waiting and self._has_room() and self._admit(self.waiting.first(self.running)):
            if self._is_ready(self.running[-1]):
                self._advance(self.running[-1])
        if self._cohorts.unprefilled:
            self._release_stuck_cohorts()
        # Only now: a page that this step writes cannot be read by another row of the same step.
        for segment in step.segments:
            if segment.kind == "prefill":
                self._publish(self.sequences[segment.request.id])
        if self.snapshots:
            self.snapshots.publish()

        if decoded := step.counts["decoded_sequences"]:
            step.counts.update(decode_steps=1, offered_sequences=len(offered), length_buckets=buckets)
            step.counts.update(ragged_steps=int(self.policy.ragged), draft_tokens=decoded * step.drafts)
            step.counts.update(mixed_steps=int(decoded < len(step.segments)))
        if step.segments or step.admissions or step.counts:
            if self.policy.length_bounds:
                step.length_bounds = [sequence.length_bounds for sequence in self.running]
                step.length_bounds += [(segment.start, segment.start) for segment in step.segments]
            return step
        return None

    def record(self, step: Step, result: StepResult) -> list[Output]:
        """Takes a step's result, and returns what each request gained."""
        outputs = []
        for segment in step.segments:
            sequence = self.sequences.get(segment.request.id)
            if sequence is None or sequence.request is not segment.request:
                continue  # it ended, or was cancelled, while this step was in flight
            if segment.scored:
                sequence.prompt_logprobs += result.prompt_logprobs[segment.request.id]
            if not segment.samples:
                continue
            tokens = result.tokens[segment.request.id]
            if segment.kind == "decode" and step.drafts:
                self._count_drafts(sequence, step, len(tokens) - 1)
            outputs.append(output := sequence.accept(tokens, result.logprobs.get(segment.request.id, [])))
            if output.error:
                self._distrust(sequence)
                step.counts["nonfinite_logits"] += 1
            if output.finish_reason:
                self.remove(output.id)
        return outputs

    def _release_stuck_cohorts(self) -> None:
        """Lets a cohort decode after a step in which no prompt advances, lest it hold its rows idle."""
        if self._step.counts["prefill_tokens"] or self._step.admissions:
            return
        for cohort, members in list(self._cohorts.unprefilled.items()):
            held = any(each.request.cohort == cohort and each.decoding for each in self.running)
            if held and not members <= self.paused:
                self._cohorts.release(cohort)

    def _distrust(self, sequence: Sequence) -> None:
        """Takes its pages out of the prefix index: a NaN also spoils the positions just before it."""
        for group, block_table in zip(self.groups, sequence.block_tables, strict=False):
            for page in block_table.pages.values():
                group.pool.unpublish(page)
        if self.snapshots:
            self.snapshots.discard(self._keys(sequence, 0))

    def _count_drafts(self, sequence: Sequence, step: Step, accepted: int) -> None:
        sequence.inflight_drafts -= step.drafts
        if sequence.row >= 0:
            sequence.scheduled += accepted
        if sequence.can_draft:
            self.depth.observe(step.drafts, accepted)
        step.counts["accepted_tokens"] += accepted

    def _has_room(self) -> bool:
        tokens = min(self._tokens_left, self._prefill_left, self._scratch_left)
        return (
            tokens >= self.policy.chunk_multiple
            and bool(self._free_rows)
            and not self._step.counts["preemptions"]
        )

    def _is_ready(self, sequence: Sequence) -> bool:
        held = self._cohorts.holds(sequence.request) and sequence.decoding
        return sequence.length < sequence.limit and not held and sequence.request.id not in self.paused

    def _advance(self, sequence: Sequence) -> None:
        if sequence.decoding:
            self._decode(sequence)
        else:
            self._prefill(sequence)

    def _decode(self, sequence: Sequence) -> None:
        start, step = sequence.scheduled, self._step
        size = 1 + step.drafts
        reach = start + sequence.inflight_drafts + size
        if size > self._tokens_left or not self._find_pages(sequence, reach):
            return
        self._tokens_left -= size
        sequence.scheduled += 1
        sequence.inflight_tokens += 1
        sequence.inflight_drafts += step.drafts
        sequence.last_decoded = self._planned
        if self.policy.lookback and not step.drafts:
            sequence.skipped_drafter = True
        step.counts["decoded_sequences"] += 1
        step.counts["context_tokens"] += start + 1
        step.segments.append(Segment(sequence.request, sequence.row, start, size, True, kind="decode"))

    def _prefill(self, sequence: Sequence) -> None:
        """Plans a chunk of the prompt, or else of the generated tokens that a preemption lost."""
        start, unscored, span = sequence.scheduled, sequence.unscored, self.policy.score_span
        replays = start >= sequence.prefill_end
        end = min(sequence.length, start + min(self._tokens_left, self._prefill_left), self._scratch_left)
        # Decoding commits a page before it reads on.
        end = min(end, _next_multiple(start, self.page_size) if replays else sequence.prefill_end)
        if unscored and span:
            end = min(end, unscored.start if start < unscored.start else _next_multiple(start, span))
        if end < sequence.prefill_end:
            end -= end % self.policy.chunk_multiple
        if end <= start or not self._find_pages(sequence, end):
            return
        self._save_snapshots(sequence, start, end)
        samples, scored = end == sequence.length, unscored[: max(0, end - unscored.start)]
        self._scratch_left -= end
        self._tokens_left -= end - start
        self._prefill_left -= end - start
        sequence.scheduled = end
        sequence.unscored = unscored[len(scored) :]
        if samples:
            sequence.inflight_tokens += 1
            self._cohorts.leave(sequence.request)
        self._step.counts.update(prefill_tokens=end - start, partial_chunks=int(not samples))
        segment = Segment(sequence.request, sequence.row, start, end - start, samples, scored)
        self._step.segments.append(segment._replace(kind="replay") if replays else segment)

    def _save_snapshots(self, sequence: Sequence, start: int, end: int) -> None:
        """Has a chunk save its state wherever a later prompt is likely to resume.

        That is where this one parted from an earlier one, and where a repeat of it or its next turn would.
        """
        if not self.snapshots:
            return
        repeated = sequence.prefill_end - 1 - self.policy.lookback
        continued = min(repeated, sequence.prefill_end - TEMPLATE_TAIL)
        for position in sorted(
            {each - each % self._grid for each in (sequence.junction, continued, repeated)}
        ):
            if start < position <= end:
                pages = position // self.page_size
                if (slot := self.snapshots.take(self._keys(sequence, pages)[pages - 1])) is not None:
                    self._step.saves.append(Snapshot(sequence.row, position, slot))
                    self._step.counts["saved_snapshots"] += 1

    def _find_pages(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the newest until the pages are there. False if that was this sequence."""
        for number, (group, block_table) in enumerate(zip(self.groups, sequence.block_tables, strict=True)):
            if group.window and not self.policy.eager:
                group.slide(block_table, sequence.scheduled - self.policy.lookback)
            if (missing := group.columns(tokens) - block_table.end) <= 0:
                continue
            while not group.pool.can_take(missing):
                self.waiting.preempted.appendleft(self.running[-1])
                self._evict(self.running[-1])
                self._step.counts["preemptions"] += 1
                if sequence.row < 0:
                    return False
            self._map(number, sequence, group.grow(block_table, tokens))
        return True

    def _admit(self, sequence: Sequence) -> bool:
        # A preempted sequence may still have a token in flight, without which it cannot be resumed.
        if sequence.inflight_tokens:
            return False
        if (keys := self._cached_prefix(sequence)) is None:
            return False
        block_tables = [group.cached(keys) for group in self.groups]
        reserved = sequence.limit + self.depth.overshoot
        for group, block_table in zip(self.groups, block_tables, strict=True):
            if self.policy.eager:
                wanted = group.columns(reserved)
            else:
                # A spare page for each running sequence keeps this one from being preempted at once.
                shared = sum(group.pool.references[page] > 0 for page in block_table.pages.values())
                wanted = group.peak(sequence.length, self.policy.step_tokens) - shared + len(self.running)
            if not group.pool.can_take(wanted):
                return False

        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.row, sequence.block_tables = self._free_rows.pop(), block_tables
        sequence.skipped_drafter = False
        sequence.scheduled = cached = len(keys) * self.page_size
        for number, (group, block_table) in enumerate(zip(self.groups, block_tables, strict=True)):
            for page in block_table.pages.values():
                group.pool.share(page)
            self._map(number, sequence, block_table.pages)
        if self.policy.eager:
            self._find_pages(sequence, reserved)
        admission = Admission(
            sequence.request, sequence.row, list(sequence.tokens), cached, sequence.prefill_end
        )
        self._step.admissions.append(admission)
        if self.snapshots and keys:
            self._step.restores.append(Snapshot(sequence.row, cached, self.snapshots.use(keys[-1])))
        if self.policy.prefix_cache:
            self._step.counts.update(prefix_query_tokens=sequence.length, prefix_hit_tokens=cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.queued_seconds = cached, time.monotonic() - sequence.arrived
            self._step.counts["prompt_tokens"] += sequence.length
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[bytes] | None:
        """The keys of the pages to share; None if the next step will offer more, as it does to a fork."""
        if not self.policy.prefix_cache:
            return []
        first_logits = sequence.unscored.start if sequence.unscored else sequence.length - 1
        first_fed = min(first_logits, sequence.prefill_end - 1) - self.policy.lookback
        stride = self._grid // self.page_size
        most = max(0, first_fed // self.page_size) // stride * stride
        keys = self._keys(sequence, most)[:most]
        resumable = set.intersection(*(group.resumable(keys) for group in self.groups))
        hits = [pages for pages in resumable if pages % stride == 0]
        hit = max(hits)
        if hit < most and self._is_being_written(keys, hit + stride - 1):
            return None
        sequence.junction = hit * self.page_size
        if snapshots := self.snapshots:
            hit = max(pages for pages in hits if not pages or keys[pages - 1] in snapshots)
            if not snapshots.pending.keys().isdisjoint(keys[hit:]):
                return None
        return keys[:hit]

    def _is_being_written(self, keys: list[bytes], page: int) -> bool:
        """Whether the step being planned completes this one of the pages with these keys."""
        for segment in self._step.segments:
            writer = self.sequences[segment.request.id]
            writing = writer.block_tables[0].published <= page < self._final_pages(writer)
            if writing and self._keys(writer, page + 1)[page] == keys[page]:
                return True
        return False

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        return sequence.page_keys(count, self.page_size, self.policy.lookahead)

    def _final_pages(self, sequence: Sequence) -> int:
        """How many of its pages hold only prefilled tokens, whose entries no later step changes."""
        return min(sequence.scheduled, max(0, sequence.prefill_end - self.policy.lookahead)) // self.page_size

    def _publish(self, sequence: Sequence) -> None:
        """Offers the sequence's final pages to the prefix index."""
        if not self.policy.prefix_cache:
            return
        if (full := self._final_pages(sequence)) > sequence.block_tables[0].published:
            keys = self._keys(sequence, full)
            for group, block_table in zip(self.groups, sequence.block_tables, strict=True):
                group.publish(block_table, keys, full)

    def _map(self, group: int, sequence: Sequence, pages: dict[int, int]) -> None:
        self._step.page_writes += [
            PageWrite(group, sequence.row, column, page) for column, page in pages.items()
        ]

    def _evict(self, sequence: Sequence) -> None:
        for group, block_table in zip(self.groups, sequence.block_tables, strict=True):
            group.release(block_table)
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.block_tables, sequence.scheduled = -1, [], 0


def _next_multiple(position: int, size: int) -> int:
    return (position // size + 1) * size

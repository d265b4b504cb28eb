"""Decides how many tokens each request gets in the next step, and owns the pages and rows."""

import time

from arc.scheduler.adapters import AdapterSlots
from arc.scheduler.cohorts import Cohorts
from arc.scheduler.depth import Depth
from arc.scheduler.group import BlockTable, CacheGroup
from arc.scheduler.host_tier import HostTier
from arc.scheduler.pages import PagePool
from arc.scheduler.policy import Policy
from arc.scheduler.prefix_cache import PrefixCache
from arc.scheduler.queue import WaitingQueue
from arc.scheduler.sequence import Sequence
from arc.scheduler.snapshots import Snapshots
from arc.types.errors import RequestError
from arc.types.request import Limits, Output, Request
from arc.types.step import Admission, PageWrite, Segment, Snapshot, Step, StepResult, Transfer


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
        host: HostTier | None = None,
    ) -> None:
        """With a `host` tier, the groups and the snapshots must have its pools."""
        self.policy, self.limits, self.groups, self.snapshots = policy, limits, groups, snapshots
        self.depth, self.host = depth or Depth(), host
        self.page_size = groups[0].page_size
        self._sliding = [(n, group) for n, group in enumerate(groups) if group.window and not policy.eager]
        self._prefixes = PrefixCache(policy, groups, snapshots)
        self.sequences: dict[str, Sequence] = {}
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []
        self.paused: set[str] = set()  # requests that get no tokens for now, such as for want of a mask
        self._rows = host.rows if host else PagePool(policy.max_seqs)
        self._adapters = AdapterSlots(policy.adapter_slots)
        self._cohorts = Cohorts()
        self._planned = 0
        self._step, self._tokens_left, self._prefill_left, self._scratch_left = Step(), 0, 0, 0
        self._short_of_pages = False  # in the step being planned

    @property
    def idle(self) -> bool:
        return not self.sequences and not (self.host and self.host.busy)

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
        self._drop_swap(sequence)
        self._cohorts.leave(sequence.request)
        self.paused.discard(request_id)
        return True

    def schedule(self) -> Step | None:
        """Plans the next step; None if nothing can run."""
        step = self._step = Step()
        self._tokens_left, self._scratch_left = self.policy.step_tokens, self.policy.scratch_tokens
        self._planned, self._short_of_pages = self._planned + 1, False
        for sequence in self.running:
            if sequence.awaited and self.host and sequence.awaited <= self.host.done:
                self._arrive(sequence)
            if self._is_held(sequence):  # or it would keep its whole last chunk from the rest of its cohort
                self._slide(sequence)
        ready = [sequence for sequence in self.running if self._is_ready(sequence)]
        offered = [sequence for sequence in ready if sequence.decoding]
        # Not only those that are ready: one that is paused for a mask waits for this step too.
        mixed = any(s.decoding and s.length < s.limit and not self._is_held(s) for s in self.running)
        self._prefill_left = (self.policy.mixed_tokens if mixed else None) or self.policy.step_tokens
        buckets = 1
        if offered and not self.policy.ragged:
            turn = min(offered, key=lambda sequence: sequence.last_decoded).scheduled
            buckets = len({sequence.scheduled for sequence in offered})
            ready = [sequence for sequence in ready if not sequence.decoding or sequence.scheduled == turn]
        if self.depth.most and (decoding := [sequence for sequence in ready if sequence.decoding]):
            step.drafts = self.depth.choose(len(decoding), sum(each.scheduled for each in decoding))
        if mixed and self._prefill_left >= 4 * self.policy.padded_to:
            generated = sum(sequence.decoding for sequence in ready) * (1 + step.drafts)
            self._prefill_left -= (generated + self._prefill_left) % self.policy.padded_to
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
                self._prefixes.publish(self.sequences[segment.request.id])
        if self.snapshots:
            self.snapshots.publish()
        if self.host:
            self.host.attach(step)
        if step.transfer:
            step.counts["host_stored_tokens"] += self._stored_tokens(step.transfer)
        if step.segments and (adapters := self.limits.adapters):
            step.counts["lora_tokens"] += sum(s.size for s in step.segments if s.request.adapter in adapters)
        self._count_decodes(len(offered), buckets)
        if step.segments or step.admissions or step.transfer or step.counts:
            if self.policy.length_bounds:
                step.length_bounds = [sequence.length_bounds for sequence in self.running]
                step.length_bounds += [(segment.start, segment.start) for segment in step.segments]
            return step
        return None

    def force(self, step: Step, request_id: str, tokens: list[int]) -> None:
        """Adds tokens after the draw of a launched step, which must keep none of the row's drafts."""
        step.forced[request_id] = tokens
        step.counts["forced_tokens"] += len(tokens)
        self.sequences[request_id].inflight_tokens += len(tokens)

    def defer(self, step: Step, segment: Segment) -> Segment:
        """Takes a draw out of a launched step, and pauses its request. Returns the draw's segment."""
        step.segments[step.segments.index(segment)] = segment._replace(samples=False)
        step.counts["late_masks"] += 1
        if segment.kind == "decode":
            self.sequences[segment.request.id].inflight_drafts -= step.drafts
        self.paused.add(segment.request.id)
        return segment._replace(scored=range(0))

    def record(self, step: Step, result: StepResult) -> list[Output]:
        """Takes a step's result, and returns what each request gained."""
        outputs = []
        if result.survivors:
            self.depth.foresee(result.survivors)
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
            if forced := step.forced.get(segment.request.id):
                tokens = tokens + forced
                sequence.inflight_tokens -= len(forced)
            outputs.append(output := sequence.accept(tokens, result.logprobs.get(segment.request.id, [])))
            if output.error:
                self._prefixes.distrust(sequence)
                step.counts["nonfinite_logits"] += 1
            if output.finish_reason:
                self.remove(output.id)
        return outputs

    def _release_stuck_cohorts(self) -> None:
        """Lets a cohort decode after a step in which no prompt advances, lest it hold its rows idle."""
        if (
            self._step.counts["prefill_tokens"]
            or self._step.admissions
            or any(s.awaited for s in self.running)
        ):
            return
        for cohort, members in list(self._cohorts.unprefilled.items()):
            held = any(each.request.cohort == cohort and each.decoding for each in self.running)
            if held and not members <= self.paused:
                self._cohorts.release(cohort)

    def _count_decodes(self, offered: int, buckets: int) -> None:
        step = self._step
        if lengths := [segment.start + 1 for segment in step.segments if segment.kind == "decode"]:
            step.counts.update(
                decode_steps=1,
                mixed_steps=int(len(lengths) < len(step.segments)),
                ragged_steps=int(self.policy.ragged),
                offered_sequences=offered,
                decoded_sequences=len(lengths),
                length_buckets=buckets,
                context_tokens=sum(lengths),
                draft_tokens=len(lengths) * step.drafts,
            )

    def _stored_tokens(self, transfer: Transfer) -> int:
        """The tokens that it takes to host memory, by the pages of the largest group."""
        largest = max(range(len(self.groups)), key=lambda number: self.groups[number].pool.total)
        return self.page_size * sum(copy.kind == largest for copy in transfer.stores)

    def _count_drafts(self, sequence: Sequence, step: Step, accepted: int) -> None:
        sequence.inflight_drafts -= step.drafts
        if sequence.row >= 0 or sequence.swap:
            sequence.scheduled += accepted
        self.depth.observe(step.drafts, accepted)
        step.counts["accepted_tokens"] += accepted

    def _has_room(self) -> bool:
        tokens = min(self._tokens_left, self._prefill_left, self._scratch_left)
        return tokens >= self.policy.chunk_multiple and self._rows.can_take(1) and not self._short_of_pages

    def _is_held(self, sequence: Sequence) -> bool:
        return self._cohorts.holds(sequence.request) and sequence.decoding

    def _is_ready(self, sequence: Sequence) -> bool:
        aside = sequence.awaited or sequence.request.id in self.paused
        return sequence.length < sequence.limit and not self._is_held(sequence) and not aside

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
        step.segments.append(Segment(sequence.request, sequence.row, start, size, True, kind="decode"))

    def _prefill(self, sequence: Sequence) -> None:
        """Plans a chunk of the prompt, or else of generated tokens: lost by a preemption, or forced."""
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
        if saves := self._prefixes.save_snapshots(sequence, start, end):
            self._step.saves += saves
            self._step.counts["saved_snapshots"] += len(saves)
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

    def _find_pages(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the newest until there are pages. False if that was this one, or they are not free yet."""
        self._slide(sequence)
        for number, group in enumerate(self.groups):
            block_table = sequence.block_tables[number]
            if (missing := group.columns(tokens) - block_table.end) <= 0:
                continue
            while not group.pool.can_take(missing):
                self._short_of_pages = True
                if (leaving := group.pool.leaving()) and group.pool.can_take(missing - leaving):
                    return False
                self._preempt(self.running[-1])
                if sequence.row < 0:
                    return False
            self._map(number, sequence, group.grow(block_table, tokens))
        return True

    def _slide(self, sequence: Sequence) -> None:
        """Frees the pages that its windows have left behind."""
        for number, group in self._sliding:
            group.slide(sequence.block_tables[number], sequence.scheduled - self.policy.lookback)

    def _preempt(self, sequence: Sequence) -> None:
        """Sends it back to the queue: swapped out whole if the host tier has room, or else to start anew."""
        if self.host and sequence.scheduled and not sequence.awaited:
            sequence.swap = self.host.swap_out(sequence.row, sequence.block_tables)
            self._step.counts["swaps"] += sequence.swap is not None
        self._evict(sequence)
        self.waiting.preempted.appendleft(sequence)
        self._step.counts["preemptions"] += 1

    def _admit(self, sequence: Sequence) -> bool:
        # A preempted sequence may still have a token in flight, without which it cannot be resumed.
        if sequence.inflight_tokens or not self._adapters.can_use(sequence.adapter):
            return False
        if not (self._swap_in if sequence.swap else self._resume)(sequence):
            return False
        sequence.adapter_slot = self._adapters.use(sequence.adapter, self._step)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        for number, block_table in enumerate(sequence.block_tables):
            self._map(number, sequence, block_table.pages)
        if self.policy.eager:
            self._find_pages(sequence, sequence.limit + self.depth.overshoot)
        sequence.awaited = self._arrival(sequence)
        # Entering resets the row from its pages: so a hit enters after its copies, and a swap before them.
        if sequence.swap or not sequence.awaited:
            self._enter(sequence)
        return True

    def _resume(self, sequence: Sequence) -> bool:
        """Gives it a row, and what the prefix cache has of its prompt. False if it must wait."""
        writers = (self.sequences[segment.request.id] for segment in self._step.segments)
        if (keys := self._prefixes.find(sequence, writers)) is None:
            return False
        if self.policy.eager:
            wanted = [group.columns(sequence.limit + self.depth.overshoot) for group in self.groups]
            fits = all(group.pool.can_take(count) for group, count in zip(self.groups, wanted, strict=True))
        else:
            shared = [group.pool.in_use(group.needed(keys).values()) for group in self.groups]
            fits = self._fit([self._peak(g, sequence) - n for g, n in zip(self.groups, shared, strict=True)])
        if not fits or (self.snapshots and keys and not self.snapshots.can_use(keys[-1])):
            return False

        counts, cached = self._step.counts, len(keys) * self.page_size
        if self.host:
            counts["host_hit_tokens"] += cached - self._prefixes.on_device(keys)
        if self.policy.prefix_cache:
            counts.update(prefix_query_tokens=sequence.length, prefix_hit_tokens=cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.queued_seconds = cached, time.monotonic() - sequence.arrived
            counts["prompt_tokens"] += sequence.length
        [sequence.row] = self._rows.take(1)
        sequence.block_tables = [group.resume(keys) for group in self.groups]
        sequence.scheduled = cached
        if self.snapshots and keys:
            [sequence.snapshot] = self.snapshots.pool.use(keys[-1:])
        return True

    def _swap_in(self, sequence: Sequence) -> bool:
        """Gives it a row and pages for all that it had. False if it must wait."""
        assert self.host and sequence.swap
        wanted = zip(self.groups, self.host.wanted(sequence.swap), sequence.swap.block_tables, strict=True)
        if not self._fit([count + self._growth(group, sequence, table) for group, count, table in wanted]):
            return False
        sequence.row, sequence.block_tables = self.host.swap_in(sequence.swap)
        return True

    def _fit(self, wanted: list[int]) -> bool:
        """Whether each group has so many pages, beyond those that the running sequences are about to take."""
        arriving = [sequence for sequence in self.running if sequence.awaited]
        for number, (group, count) in enumerate(zip(self.groups, wanted, strict=True)):
            owed = sum(self._growth(group, each, each.block_tables[number]) for each in arriving)
            # A spare page for each running sequence keeps the new one from being preempted at once.
            if not group.pool.can_take(count + owed + len(self.running)):
                return False
        return True

    def _peak(self, group: CacheGroup, sequence: Sequence) -> int:
        return group.peak(sequence.length, self.policy.step_tokens)

    def _growth(self, group: CacheGroup, sequence: Sequence, block_table: BlockTable) -> int:
        """The most pages that it adds to these before its next token."""
        return max(0, self._peak(group, sequence) - len(block_table.pages))

    def _arrival(self, sequence: Sequence) -> int:
        """The number of the last transfer that brings it anything; 0 if all is here."""
        tables = zip(self.groups, sequence.block_tables, strict=True)
        arrivals = [group.pool.arrival(block_table.pages.values()) for group, block_table in tables]
        if self.snapshots and sequence.snapshot is not None:
            arrivals.append(self.snapshots.pool.arrival([sequence.snapshot]))
        return max(*arrivals, self._rows.arrival([sequence.row]))

    def _arrive(self, sequence: Sequence) -> None:
        sequence.awaited = 0
        if sequence.swap:
            self._drop_swap(sequence)
        else:
            self._enter(sequence)

    def _enter(self, sequence: Sequence) -> None:
        """Has the step hand the sequence to its row on the device."""
        row, tokens, cached = sequence.row, list(sequence.tokens), sequence.scheduled
        self._step.admissions.append(
            Admission(sequence.request, row, tokens, cached, sequence.prefill_end, sequence.adapter_slot)
        )
        if sequence.snapshot is not None:
            self._step.restores.append(Snapshot(row, cached, sequence.snapshot))
        self._drop_snapshot(sequence)

    def _drop_snapshot(self, sequence: Sequence) -> None:
        if self.snapshots and sequence.snapshot is not None:
            self.snapshots.pool.release(sequence.snapshot)
        sequence.snapshot = None

    def _drop_swap(self, sequence: Sequence) -> None:
        if self.host and sequence.swap:
            self.host.drop(sequence.swap)
        sequence.swap = None

    def _map(self, group: int, sequence: Sequence, pages: dict[int, int]) -> None:
        self._step.page_writes += [
            PageWrite(group, sequence.row, column, page) for column, page in pages.items()
        ]

    def _evict(self, sequence: Sequence) -> None:
        if self.host:
            self._prefixes.back_up(sequence)  # again, since the host may have evicted them while it ran
        for group, block_table in zip(self.groups, sequence.block_tables, strict=True):
            group.release(block_table)
        self._drop_snapshot(sequence)
        self.running.remove(sequence)
        self._rows.release(sequence.row)
        self._adapters.release(sequence.adapter_slot)
        sequence.row, sequence.block_tables, sequence.awaited = -1, [], 0
        if not sequence.swap:
            sequence.scheduled = 0


def _next_multiple(position: int, size: int) -> int:
    return (position // size + 1) * size
